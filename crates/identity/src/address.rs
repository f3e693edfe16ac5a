//! Client addresses, cut to the network that one client controls.

use crate::{Class, Hasher};
use limit_id_limiter::units::whole_number;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefixes {
    v4: u8,
    v6: u8,
    /// Over the bytes as they are in memory.
    v4_mask: u32,
}

impl Default for Prefixes {
    fn default() -> Self {
        Self::new(32, 64)
    }
}

impl Prefixes {
    fn new(v4: u8, v6: u8) -> Self {
        Self {
            v4,
            v6,
            v4_mask: ((u64::MAX << 32 >> v4) as u32).to_be(),
        }
    }

    /// Cuts nothing off.
    pub fn whole() -> Self {
        Self::new(32, 128)
    }

    /// Reads `24/56`.
    pub fn parse(text: &str) -> Option<Self> {
        let (v4, v6) = text.split_once('/')?;
        Some(Self::new(prefix_length(v4, 32)?, prefix_length(v6, 128)?))
    }
}

fn prefix_length(text: &str, max: u8) -> Option<u8> {
    u8::try_from(whole_number(text)?)
        .ok()
        .filter(|&length| length <= max)
}

/// Displays as `203.0.113.7` or `2001:db8::/64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    V4(Ipv4Addr, u8),
    V6(Ipv6Addr, u8),
}

impl Network {
    #[inline(always)]
    pub fn of(address: IpAddr, prefixes: Prefixes) -> Self {
        match address {
            IpAddr::V4(address) => Self::of_v4(address, prefixes),
            IpAddr::V6(address) => Self::of_v6(address, prefixes),
        }
    }

    #[inline(always)]
    fn of_v4(address: Ipv4Addr, prefixes: Prefixes) -> Self {
        let masked = u32::from_ne_bytes(address.octets()) & prefixes.v4_mask;
        Self::V4(masked.to_ne_bytes().into(), prefixes.v4)
    }

    #[inline(never)]
    fn of_v6(address: Ipv6Addr, prefixes: Prefixes) -> Self {
        if let Some(address) = address.to_ipv4_mapped() {
            return Self::of_v4(address, prefixes);
        }
        let mask = !u128::MAX.checked_shr(prefixes.v6.into()).unwrap_or(0);
        Self::V6((address.to_bits() & mask).into(), prefixes.v6)
    }

    /// The inverse of displaying it.
    pub fn parse(text: &str) -> Option<Self> {
        let (address, length) = text
            .split_once('/')
            .map_or((text, None), |(address, length)| (address, Some(length)));
        let address = address.parse::<IpAddr>().ok()?.to_canonical();
        let bits = if address.is_ipv4() { 32 } else { 128 };
        let length = length.map_or(Some(bits), |length| prefix_length(length, bits))?;
        Some(Self::of(address, Prefixes::new(length.min(32), length)))
    }

    #[inline(always)]
    pub fn id(self, hasher: &Hasher) -> u64 {
        match self {
            Self::V4(address, length) => {
                let word =
                    u64::from(u32::from_le_bytes(address.octets())) | u64::from(length) << 32;
                hasher.hash_short(Class::Address, word, 5)
            }
            Self::V6(address, length) => id_of_v6(address, length, hasher),
        }
    }
}

fn id_of_v6(address: Ipv6Addr, length: u8, hasher: &Hasher) -> u64 {
    let mut bytes = [length; 17];
    bytes[..16].copy_from_slice(&address.octets());
    hasher.hash(Class::Address, &bytes)
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::V4(address, 32) => write!(formatter, "{address}"),
            Self::V6(address, 128) => write!(formatter, "{address}"),
            Self::V4(address, length) => write!(formatter, "{address}/{length}"),
            Self::V6(address, length) => write!(formatter, "{address}/{length}"),
        }
    }
}
