//! How many tokens a text is, without a tokenizer: each character weighs what its script usually
//! does. `scripts/bench llm-estimate` holds the weights against real tokenizers.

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
        for (at, &byte) in text.iter().enumerate() {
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

    pub fn add_text(&mut self, text: &[u8]) {
        for &byte in text {
            self.add_byte(byte);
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
        // Tokenizers know few words of Lao, Tibetan, Ethiopic and Cherokee.
        if !byte.is_ascii()
            && matches!(
                (std::mem::replace(&mut self.previous_byte, byte), byte),
                (0xE0, 0xBA..) | (0xE1, 0x88..0x90)
            )
        {
            self.weight += TOKEN;
        }
    }

    #[cold]
    fn add_digit(&mut self, digit: u8) {
        self.code = self.code << 4 | char::from(digit).to_digit(16).unwrap_or(0) as u16;
        self.escaped += 1;
        if usize::from(self.escaped) == r"\u0000".len() {
            // Half of a surrogate pair is no character.
            let character = char::from_u32(self.code.into()).unwrap_or(char::REPLACEMENT_CHARACTER);
            for byte in character.encode_utf8(&mut [0; 4]).bytes() {
                self.add_unescaped(byte);
            }
        }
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
