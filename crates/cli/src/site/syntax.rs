//! From the text of a configuration to its directives, with each `include` in its place.

use crate::Result;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const MAX_DEPTH: usize = 100;
const MAX_FILES: usize = 100_000;
/// What `nginx -T` writes before each file.
const HEADING: &str = "\n# configuration file ";

#[derive(Clone)]
pub struct Directive {
    pub words: Vec<String>,
    pub place: String,
    pub inner: Vec<Directive>,
}

impl Directive {
    pub fn words(&self) -> Vec<&str> {
        self.words.iter().map(String::as_str).collect()
    }

    pub fn name(&self) -> &str {
        self.words.first().map_or("", String::as_str)
    }

    pub fn has(&self, wanted: &impl Fn(&Self) -> bool) -> bool {
        wanted(self) || self.inner.iter().any(|inner| inner.has(wanted))
    }
}

pub struct Files {
    pub directory: PathBuf,
    /// The files in the output of `nginx -T`.
    dumped: BTreeMap<PathBuf, String>,
    count: usize,
}

fn read_text(path: &Path) -> Result<String> {
    let bytes =
        std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes)
        .trim_start_matches('\u{feff}')
        .to_owned())
}

/// What is inside `http`. A file without that is taken to be its inside. A missing file becomes a
/// directive `include`.
pub fn read(path: &Path) -> Result<(Directive, PathBuf)> {
    let text = format!("\n{}", read_text(path)?.replace("\r\n", "\n"));
    let parts = text
        .split(HEADING)
        .skip(1)
        .filter_map(|part| part.split_once(":\n"));
    let dumped: Vec<_> = parts
        .map(|(name, text)| (PathBuf::from(name), text.to_owned()))
        .collect();
    let (main, text) = dumped
        .first()
        .cloned()
        .unwrap_or_else(|| (path.to_owned(), text[1..].to_owned()));
    let directory = main.parent().unwrap_or(Path::new("")).to_owned();
    let mut files = Files {
        directory,
        dumped: dumped.into_iter().collect(),
        count: 0,
    };
    let mut inner = files.block(
        &mut Text {
            rest: &text,
            line: 1,
            path: &main,
        },
        0,
        false,
    )?;
    let http = inner
        .iter()
        .position(|it| it.name() == "http")
        .map(|index| inner.swap_remove(index));
    Ok((
        http.unwrap_or(Directive {
            words: vec!["http".to_owned()],
            place: String::new(),
            inner,
        }),
        files.directory,
    ))
}

impl Files {
    fn block(
        &mut self,
        text: &mut Text<'_>,
        depth: usize,
        is_open: bool,
    ) -> Result<Vec<Directive>> {
        let (mut all, mut words, mut place) = (Vec::new(), Vec::<String>::new(), String::new());
        if depth > MAX_DEPTH || self.count > MAX_FILES {
            return Err(format!(
                "blocks or includes are nested too deeply in {}",
                text.place()
            )
            .into());
        }
        loop {
            match text.token()? {
                Token::Word(word) => {
                    if words.is_empty() {
                        place = text.place();
                    }
                    words.push(word);
                    continue;
                }
                Token::Mark(';') if words.len() == 2 && words[0] == "include" => {
                    let missing = || {
                        vec![Directive {
                            words: words.clone(),
                            place: place.clone(),
                            inner: Vec::new(),
                        }]
                    };
                    all.extend(self.include(&words[1], depth)?.unwrap_or_else(missing));
                }
                Token::Mark(mark @ (';' | '{')) if !words.is_empty() => {
                    let inner = match mark {
                        '{' if words[0].ends_with("_by_lua_block") => {
                            text.skip_code().map(|()| Vec::new())?
                        }
                        '{' => self.block(text, depth + 1, true)?,
                        _ => Vec::new(),
                    };
                    all.push(Directive {
                        words: std::mem::take(&mut words),
                        place: place.clone(),
                        inner,
                    });
                }
                Token::Mark('}') if is_open && words.is_empty() => return Ok(all),
                Token::End if !is_open && words.is_empty() => return Ok(all),
                Token::Mark(mark) => {
                    return Err(format!("unexpected \"{mark}\" in {}", text.place()).into());
                }
                Token::End => {
                    return Err(format!("unexpected end of file in {}", text.place()).into());
                }
            }
            words.clear();
        }
    }

    fn include(&mut self, pattern: &str, depth: usize) -> Result<Option<Vec<Directive>>> {
        let whole = self.directory.join(pattern).to_string_lossy().into_owned();
        let mut all = Vec::new();
        let options = glob::MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            case_sensitive: true,
        };
        let paths: Vec<_> = if self.dumped.is_empty() {
            glob::glob_with(&whole, options)?
                .flatten()
                .filter(|path| path.is_file())
                .collect()
        } else {
            let pattern = glob::Pattern::new(&whole)?;
            self.dumped
                .keys()
                .filter(|path| pattern.matches_path_with(path, options))
                .cloned()
                .collect()
        };
        for path in &paths {
            let text = self
                .dumped
                .get(path)
                .cloned()
                .map_or_else(|| read_text(path), Ok)?;
            self.count += 1;
            all.extend(self.block(
                &mut Text {
                    rest: &text,
                    line: 1,
                    path,
                },
                depth + 1,
                false,
            )?);
        }
        let is_empty_folder = pattern.contains('*')
            && (!self.dumped.is_empty() || Path::new(&whole).parent().is_some_and(Path::is_dir));
        Ok((!paths.is_empty() || is_empty_folder).then_some(all))
    }
}

enum Token {
    Word(String),
    Mark(char),
    End,
}

struct Text<'t> {
    rest: &'t str,
    line: usize,
    path: &'t Path,
}

impl Text<'_> {
    fn place(&self) -> String {
        format!("{}:{}", self.path.display(), self.line)
    }

    fn next(&mut self) -> Option<char> {
        let letter = self.rest.chars().next()?;
        self.rest = &self.rest[letter.len_utf8()..];
        self.line += usize::from(letter == '\n');
        Some(letter)
    }

    fn token(&mut self) -> Result<Token> {
        loop {
            match self.rest.chars().next() {
                None => return Ok(Token::End),
                Some('#') => self.rest = self.rest.trim_start_matches(|letter| letter != '\n'),
                Some(' ' | '\t' | '\r' | '\n') => _ = self.next(),
                Some(';' | '{' | '}') => return Ok(self.next().map_or(Token::End, Token::Mark)),
                Some('"' | '\'') => {
                    let quote = self.next();
                    return self.word(quote).map(Token::Word);
                }
                Some(_) => return self.word(None).map(Token::Word),
            }
        }
    }

    fn word(&mut self, quote: Option<char>) -> Result<String> {
        let mut word = String::new();
        loop {
            let ends = |letter| {
                matches!(letter, ' ' | '\t' | '\r' | '\n' | ';')
                    || letter == '{' && !word.ends_with('$')
            };
            if quote.is_none() && self.rest.chars().next().is_none_or(ends) {
                return Ok(word);
            }
            match self
                .next()
                .ok_or_else(|| format!("a quote is not closed in {}", self.place()))?
            {
                '\\' => match self.next() {
                    Some(letter @ ('"' | '\'' | '\\')) => word.push(letter),
                    Some('t') => word.push('\t'),
                    Some('r') => word.push('\r'),
                    Some('n') => word.push('\n'),
                    other => word.extend(['\\'].into_iter().chain(other)),
                },
                letter if Some(letter) == quote => return Ok(word),
                letter => word.push(letter),
            }
        }
    }

    /// To the end of a block of Lua.
    fn skip_code(&mut self) -> Result<()> {
        let mut depth = 1_usize;
        while depth > 0 {
            match self
                .next()
                .ok_or_else(|| format!("unexpected end of file in {}", self.place()))?
            {
                '{' => depth += 1,
                '}' => depth -= 1,
                '-' if self.rest.starts_with('-') => {
                    self.rest = self.rest.trim_start_matches(|letter| letter != '\n')
                }
                quote @ ('"' | '\'') => _ = self.word(Some(quote))?,
                _ => {}
            }
        }
        Ok(())
    }
}
