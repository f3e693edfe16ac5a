//! The limits as the manual words them: a map of keys, exact fractions, no packing and no locks.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Rate {
        requests: u64,
        period: u64,
        burst: u64,
    },
    /// A window of `length` that starts at a multiple of it if `aligned`, or else at the first
    /// request.
    Quota {
        limit: u64,
        length: u64,
        aligned: bool,
    },
    Concurrency(u64),
}

/// For a rate, `spent` is requests times the period and `time` is when that was so. For a quota,
/// `time` is the window's end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    spent: u128,
    time: u64,
}

pub struct Model {
    limit: Limit,
    accounts: BTreeMap<u64, Account>,
}

impl Model {
    pub fn new(limit: Limit) -> Self {
        Self {
            limit,
            accounts: BTreeMap::new(),
        }
    }

    fn units(&self, cost: u64) -> u128 {
        u128::from(cost)
            * if let Limit::Rate { period, .. } = self.limit {
                period.into()
            } else {
                1
            }
    }

    fn capacity(&self) -> u128 {
        self.units(match self.limit {
            Limit::Rate { burst, .. } => burst + 1,
            Limit::Quota { limit, .. } | Limit::Concurrency(limit) => limit,
        })
    }

    fn advance(&self, account: Account, now: u64) -> Account {
        match self.limit {
            Limit::Rate { requests, .. } => {
                let drained = u128::from(now - account.time) * u128::from(requests);
                Account {
                    spent: account.spent.saturating_sub(drained),
                    time: now,
                }
            }
            Limit::Quota {
                length, aligned, ..
            } if account.time <= now || account.spent == 0 => Account {
                spent: 0,
                time: now + length - if aligned { now % length } else { 0 },
            },
            _ => account,
        }
    }

    fn account(&self, key: u64, now: u64) -> Account {
        self.advance(self.accounts.get(&key).copied().unwrap_or_default(), now)
    }

    pub fn fits(&self, key: u64, cost: u64, now: u64) -> bool {
        self.account(key, now).spent + self.units(cost) <= self.capacity()
    }

    pub fn remaining(&self, key: u64, now: u64) -> u64 {
        (self.capacity().saturating_sub(self.account(key, now).spent) / self.units(1)) as u64
    }

    /// Returns the account as the charge left it.
    pub fn charge(&mut self, key: u64, cost: u64, now: u64) -> Account {
        let mut account = self.account(key, now);
        account.spent += self.units(cost);
        self.accounts.insert(key, account);
        account
    }

    /// Gives back `cost` of the charge that left `receipt`, as far as time has not cleared it.
    pub fn refund(&mut self, key: u64, cost: u64, receipt: Account, now: u64) {
        let mut account = self.account(key, now);
        let credit = match self.limit {
            Limit::Quota { .. } if account.time != receipt.time => 0,
            _ => self.units(cost).min(self.advance(receipt, now).spent),
        };
        account.spent = account.spent.saturating_sub(credit);
        self.accounts.insert(key, account);
    }
}
