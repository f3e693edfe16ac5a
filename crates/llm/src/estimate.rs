//! How many tokens a text is, without a tokenizer: each character weighs what its script usually
//! does. `scripts/bench llm-estimate` holds the weights against real tokenizers.

use std::hint::select_unpredictable;

/// What a token weighs.
const TOKEN: u64 = 100;

/// By a character's first byte in UTF-8.
const WEIGHTS: [u8; 256] = {
    let mut weights = [0; 256];
    let mut byte = 0;
    while byte < weights.len() {
        weights[byte] = match byte as u8 {
            b' ' => 15,
            b'a'..=b'z' => 22,
            b'A'..=b'Z' => 35,
            b'0'..=b'9' => 55,
            ..0x80 => 55,
            0x80..0xC0 => 0,
            // Accented Latin, which breaks a word up.
            0xC0..0xCE => 100,
            0xCE..0xD0 => 55,
            // Cyrillic.
            0xD0..0xD4 => 35,
            // Armenian, Hebrew, Arabic.
            0xD4..0xE0 => 48,
            // The scripts of India, and Thai.
            0xE0 => 52,
            // Georgian, Burmese, Khmer, and the accents of Vietnamese.
            0xE1 => 70,
            0xE2..0xF0 => 85,
            0xF0.. => 200,
        };
        byte += 1;
    }
    weights
};

/// A backslash, or the first byte of a letter whose second may tell a rare script.
#[inline]
fn is_special(byte: u8) -> bool {
    (byte == b'\\') | (byte & !1 == 0xE0)
}

/// Tokenizers know few words of Lao, Tibetan, Ethiopic and Cherokee.
#[inline]
fn is_rare(first: u8, second: u8) -> bool {
    (first == 0xE0) & (second >= 0xBA) | (first == 0xE1) & (second & !7 == 0x88)
}

/// Of a letter that starts with these bytes.
#[inline]
fn weight_of(first: u8, second: u8) -> u64 {
    u64::from(WEIGHTS[usize::from(first)]) + TOKEN * u64::from(is_rare(first, second))
}

/// Weighs the inside of JSON strings, which may come in pieces.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    weight: u64,
    /// How many bytes of an escape have come.
    escaped: u8,
    code: u16,
    previous_byte: u8,
}

impl Estimate {
    /// Of the string that `text` starts in, with what follows it. `None` if it is empty, or does
    /// not end on its line.
    #[inline]
    pub fn of_string(text: &[u8]) -> Option<(Self, &[u8])> {
        let mut estimate = Self::default();
        // Most pieces of a stream are a plain word.
        let mut plain = 0;
        while let Some(&byte @ (b' ' | b'a'..=b'z')) = text.get(plain) {
            estimate.weight += u64::from(WEIGHTS[usize::from(byte)]);
            plain += 1;
        }
        for (at, &byte) in text.iter().enumerate().skip(plain) {
            match byte {
                b'"' if estimate.escaped != 1 => {
                    return (at > 0).then(|| (estimate, &text[at + 1..]));
                }
                b'\n' | b'\r' => break,
                _ => estimate.add_byte(byte),
            }
        }
        None
    }

    pub fn add_text(&mut self, mut text: &[u8]) {
        while let [byte, rest @ ..] = text {
            if self.escaped != 0 || is_special(self.previous_byte) {
                self.add_byte(*byte);
                text = rest;
                continue;
            }
            // Only the end of this run is a branch that a text can make unpredictable.
            let mut weight = 0;
            while let [byte, rest @ ..] = text
                && !is_special(*byte)
            {
                weight += u64::from(WEIGHTS[usize::from(*byte)]);
                text = rest;
            }
            self.weight += weight;
            text = match text {
                [b'\\', b'u', a, b, c, d, rest @ ..] => {
                    // As `to_digit` gives it, without a branch.
                    let value = |digit: &u8| u16::from((digit & 0xf) + 9 * (digit >> 6));
                    self.add_code(value(a) << 12 | value(b) << 8 | value(c) << 4 | value(d));
                    rest
                }
                [b'\\', sign, rest @ ..] if *sign != b'u' => {
                    self.weight += u64::from(WEIGHTS[usize::from(b'\n')]);
                    rest
                }
                [first @ 0xE0..=0xE1, second, rest @ ..] => {
                    self.weight += weight_of(*first, *second);
                    rest
                }
                [byte, rest @ ..] => {
                    self.add_byte(*byte);
                    rest
                }
                [] => text,
            };
        }
    }

    #[inline]
    fn add_byte(&mut self, byte: u8) {
        match (self.escaped, byte) {
            (0, b'\\') | (1, b'u') => self.escaped += 1,
            (0 | 1, _) => self.add_unescaped(byte),
            _ => self.add_digit(byte),
        }
    }

    #[inline]
    fn add_unescaped(&mut self, byte: u8) {
        // An escaped line end weighs as any other sign does.
        let byte = if std::mem::take(&mut self.escaped) == 1 {
            b'\n'
        } else {
            byte
        };
        self.weight += u64::from(WEIGHTS[usize::from(byte)]);
        if !byte.is_ascii() && is_rare(std::mem::replace(&mut self.previous_byte, byte), byte) {
            self.weight += TOKEN;
        }
    }

    #[cold]
    fn add_digit(&mut self, digit: u8) {
        self.code = self.code << 4 | char::from(digit).to_digit(16).unwrap_or(0) as u16;
        self.escaped += 1;
        if usize::from(self.escaped) == r"\u0000".len() {
            self.escaped = 0;
            self.add_code(self.code);
        }
    }

    /// Half of a surrogate pair weighs as a letter of its length in UTF-8 would.
    #[inline]
    fn add_code(&mut self, code: u16) {
        let longer = select_unpredictable(code < 0x800, 0xC0 | code >> 6, 0xE0 | code >> 12);
        let first = select_unpredictable(code < 0x80, code, longer);
        self.weight += weight_of(first as u8, 0x80 | (code >> 6 & 0x3f) as u8);
    }

    pub fn add_tokens(&mut self, tokens: u64) {
        self.weight += tokens * TOKEN;
    }

    /// Adds a piece of a stream, which is at least a token unless it is empty.
    #[inline]
    pub fn add_piece(&mut self, piece: Self) {
        self.weight += if piece.weight == 0 {
            0
        } else {
            piece.weight.max(TOKEN)
        };
    }

    pub fn tokens(self) -> u64 {
        self.weight.div_ceil(TOKEN)
    }
}

#[cfg(test)]
mod tests {
    use super::Estimate;

    #[test]
    fn a_text_weighs_the_same_however_it_is_split_or_escaped() {
        let plain = "a é Ж ກ ह ሀ ế 字";
        let escaped: String = plain
            .encode_utf16()
            .map(|it| format!("\\u{it:04X}"))
            .collect();
        let weight = |text: &str, size| {
            let mut estimate = Estimate::default();
            let text = format!(r"{text}\n\\u");
            text.as_bytes()
                .chunks(size)
                .for_each(|it| estimate.add_text(it));
            estimate.weight
        };
        for size in 1..30 {
            assert_eq!(weight(plain, size), weight(plain, 1));
            assert_eq!(weight(&escaped, size), weight(plain, 1));
        }
    }
}
