//! SipHash-1-3 on whole words. The `siphasher` crate gives the same, but sets its key up anew for each
//! message, which is a sixth of the work for an address.

/// The state, with the first steps of the next round already taken: they need no input.
#[derive(Clone, Copy)]
pub struct Sip([u64; 4]);

impl Sip {
    pub fn new([first, second]: [u64; 2]) -> Self {
        let constants = [b"somepseu", b"dorandom", b"lygenera", b"tedbytes"].map(|text| u64::from_be_bytes(*text));
        Self([first ^ constants[0], second ^ constants[1], first ^ constants[2], second ^ constants[3]]).start_round()
    }

    #[inline]
    pub fn absorb(mut self, word: u64) -> Self {
        self.0[3] ^= word;
        self = self.end_round();
        self.0[0] ^= word;
        self.start_round()
    }

    /// Ends a message of so many whole `words` with the seven bytes of `tail`, whose top byte is 0.
    #[inline(always)]
    pub fn finish(self, words: usize, tail: u64) -> u64 {
        let mut sip = self.absorb(tail | (words as u64 * 8 + 7) << 56);
        sip.0[2] ^= 0xff;
        let [a, b, c, d] = sip.end_round().start_round().end_round().start_round().end_round().0;
        a ^ b ^ c ^ d
    }

    #[inline]
    fn start_round(self) -> Self {
        let [a, b, c, d] = self.0;
        let a = a.wrapping_add(b);
        Self([a.rotate_left(32), b.rotate_left(13) ^ a, c, d])
    }

    #[inline]
    fn end_round(self) -> Self {
        let [a, b, c, d] = self.0;
        let c = c.wrapping_add(d);
        let d = d.rotate_left(16) ^ c;
        let (a, c) = (a.wrapping_add(d), c.wrapping_add(b));
        Self([a, b.rotate_left(17) ^ c, c.rotate_left(32), d.rotate_left(21) ^ a])
    }
}

#[cfg(test)]
mod tests {
    use super::Sip;
    use siphasher::sip::SipHasher13;

    #[test]
    fn it_is_siphash_1_3_at_every_length() {
        let mut numbers = std::iter::successors(Some(1_u64), |it| Some(it.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ 1));
        for length in 0..70 {
            let [first, second, tail] = [(); 3].map(|()| numbers.next().unwrap());
            let words: Vec<u64> = numbers.by_ref().take(length).collect();
            let bytes: Vec<u8> = words.iter().chain([&tail]).flat_map(|word| word.to_le_bytes()).collect();
            let ours = words.into_iter().fold(Sip::new([first, second]), Sip::absorb).finish(length, tail << 8 >> 8);
            assert_eq!(ours, SipHasher13::new_with_keys(first, second).hash(&bytes[..bytes.len() - 1]));
        }
    }
}
