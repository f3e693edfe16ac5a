//! A flat view of JSON text. It checks nothing, and costs the same at any depth.

#[derive(Clone, Copy)]
pub enum Token<'t> {
    /// `[` or `{`.
    Open(u8),
    Close,
    /// Like a string, with its quotes and escapes.
    Name(&'t str),
    String(&'t str),
    /// A number, `true`, `false` or `null`.
    Bare(&'t str),
}

pub struct Tokens<'t> {
    text: &'t str,
    end: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Gap,
    Open,
    Close,
    Quote,
    Bare,
}

const CLASSES: [Class; 256] = {
    let mut classes = [Class::Bare; 256];
    let mut byte = 0;
    while byte < classes.len() {
        classes[byte] = match byte as u8 {
            0..=b' ' | b',' | b':' => Class::Gap,
            b'[' | b'{' => Class::Open,
            b']' | b'}' => Class::Close,
            b'"' => Class::Quote,
            _ => Class::Bare,
        };
        byte += 1;
    }
    classes
};

pub fn tokens(text: &str) -> Tokens<'_> {
    Tokens { text, end: 0 }
}

impl Tokens<'_> {
    /// Where the latest token ends.
    pub fn end(&self) -> usize {
        self.end
    }
}

impl<'t> Iterator for Tokens<'t> {
    type Item = Token<'t>;

    #[inline(always)]
    fn next(&mut self) -> Option<Token<'t>> {
        let bytes = self.text.as_bytes();
        let class_at = |at: usize| bytes.get(at).map(|&byte| CLASSES[usize::from(byte)]);
        let mut start = self.end;
        while class_at(start)? == Class::Gap {
            start += 1;
        }
        let mut end = start + 1;
        let token = match class_at(start)? {
            Class::Open => Token::Open(bytes[start]),
            Class::Close => Token::Close,
            Class::Quote => {
                end = string_end(bytes, end)?;
                let quoted = &self.text[start..end];
                match bytes[end..].iter().find(|&&byte| byte > b' ') {
                    Some(b':') => Token::Name(quoted),
                    _ => Token::String(quoted),
                }
            }
            Class::Bare | Class::Gap => {
                while class_at(end) == Some(Class::Bare) {
                    end += 1;
                }
                Token::Bare(&self.text[start..end])
            }
        };
        self.end = end;
        Some(token)
    }
}

#[inline(always)]
fn string_end(bytes: &[u8], mut at: usize) -> Option<usize> {
    /// A search is dearer to start than it is to look at so many bytes.
    const NEAR: usize = 6;
    let mut far = at + NEAR;
    loop {
        match bytes.get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => (at, far) = (at + 2, at + NEAR),
            _ if at < far => at += 1,
            _ => at += memchr::memchr2(b'"', b'\\', &bytes[at..])?,
        }
    }
}
