//! What the command could not follow or know, with how many requests each touched.

use std::cell::{Cell, RefCell};

/// A text can hold a value from the log, so there must be an end to them.
const MOST: usize = 1000;

#[derive(Clone, Copy)]
pub struct Gap(usize);

#[derive(Default)]
pub struct Gaps {
    /// Each with its count, and the request that touched it last.
    all: RefCell<Vec<(String, u64, u64)>>,
    pub request: Cell<u64>,
}

impl Gaps {
    pub fn add(&self, text: String) -> Gap {
        let mut all = self.all.borrow_mut();
        let text = if all.len() < MOST {
            text
        } else {
            "Further things could not be followed.".to_owned()
        };
        Gap(all
            .iter()
            .position(|(known, ..)| *known == text)
            .unwrap_or_else(|| {
                all.push((text, 0, u64::MAX));
                all.len() - 1
            }))
    }

    pub fn touch(&self, gap: Gap) {
        let (_, count, latest) = &mut self.all.borrow_mut()[gap.0];
        *count += u64::from(std::mem::replace(latest, self.request.get()) != self.request.get());
    }

    /// For a rare one, which is not worth keeping at hand.
    pub fn note(&self, text: &str) {
        self.touch(self.add(text.to_owned()));
    }

    pub fn touched(&self) -> Vec<(String, u64)> {
        self.all
            .borrow()
            .iter()
            .filter(|(_, count, _)| *count > 0)
            .map(|(text, count, _)| (text.clone(), *count))
            .collect()
    }
}
