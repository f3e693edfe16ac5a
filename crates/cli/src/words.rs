//! Figures and a log's text, as a person reads them.

use jiff::Timestamp;

/// Text from a log or a configuration, with nothing in it that could drive a terminal.
pub fn harmless(text: &[u8]) -> String {
    let is_safe = |letter: char| {
        !letter.is_control() && !matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    String::from_utf8_lossy(text)
        .chars()
        .map(|it| {
            if is_safe(it) {
                it.to_string()
            } else {
                it.escape_default().to_string()
            }
        })
        .collect()
}

/// The same for a whole report, whose line ends stay.
pub fn harmless_lines(text: &str) -> String {
    text.split('\n')
        .map(|line| harmless(line.as_bytes()))
        .collect::<Vec<_>>()
        .join("\n")
}

/// The start of a line whose fields are not known, without any word that might be a credential.
pub fn shape_of(line: &[u8]) -> String {
    const USUAL: &str =
        "GET POST PUT HEAD HTTP Bearer Basic Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec";
    let text = String::from_utf8_lossy(&line[..line.len().min(300)]);
    let ends_word = |letter: char| !letter.is_alphanumeric();
    let masked = text.split_inclusive(ends_word).map(|piece| {
        let word = piece.trim_end_matches(ends_word);
        let is_plain = word.len() <= 4 && word.chars().all(|it| it.is_ascii_digit())
            || USUAL.split(' ').any(|it| it == word);
        if is_plain {
            piece.to_owned()
        } else {
            word.chars()
                .map(|it| if it.is_numeric() { '9' } else { 'x' })
                .collect::<String>()
                + &piece[word.len()..]
        }
    });
    harmless(masked.collect::<String>().as_bytes()) + " (words are masked)"
}

pub fn date(milliseconds: u64) -> String {
    Timestamp::from_millisecond(milliseconds as i64)
        .map_or_else(|_| String::new(), |time| format!("{time:.3}"))
}

/// In UTC, to the second.
pub fn short_date(milliseconds: u64) -> String {
    date(milliseconds)
        .replace('T', " ")
        .chars()
        .take(19)
        .collect()
}

pub fn whole(number: u64) -> String {
    let digits = number.to_string();
    digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect::<Vec<_>>()
        .join(",")
}

pub fn counted(number: u64, thing: &str) -> String {
    format!(
        "{} {thing}{}",
        whole(number),
        if number == 1 { "" } else { "s" }
    )
}

/// With its share.
pub fn part(count: u64, of: u64) -> String {
    match 100.0 * count as f64 / of as f64 {
        _ if count == 0 => "0".to_owned(),
        ..0.1 => format!("{} (under 0.1%)", whole(count)),
        share => format!("{} ({share:.1}%)", whole(count)),
    }
}

/// The first column stands to the left, and the others to the right.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let others = row
            .iter()
            .zip(widths)
            .skip(1)
            .map(|(cell, width)| format!("  {cell:>width$}"));
        format!(
            "  {:<width$}{}\n",
            row[0],
            others.collect::<String>(),
            width = widths[0]
        )
    };
    rows.iter().map(line).collect()
}
