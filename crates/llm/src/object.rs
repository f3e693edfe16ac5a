//! A call's body in JSON. One pass finds its settings and weighs the rest as input, so no shape of
//! body is much dearer to read than prose is.
//!
//! Each setting must stand once and have its type, or the server might read another.

use crate::Format;
use crate::input::{Input, Place};
use crate::settings::{self, Kind, Setting};
use limit_id_identity::body::json::{self, FoldedName, Token, Tokens, tokens};
use limit_id_identity::body::{Result, Unreadable, text_of};
use serde::de::{DeserializeOwned, IgnoredAny};

/// Only a list of objects can have so many settings.
const MAX_MEMBERS: usize = 100;

pub struct Object<'t> {
    /// From its `{`.
    pub text: &'t str,
    pub members: Vec<Member<'t>>,
    pub input: Input,
}

/// A setting that the body has, at any depth.
#[derive(Clone, Copy)]
pub struct Member<'t> {
    /// The setting that it stands in.
    pub outer: Option<&'static str>,
    pub setting: Setting<'t>,
    pub value: &'t str,
    /// The elements of a list of input.
    pub length: u64,
}

impl<'t> Object<'t> {
    pub fn read(format: Format, body: &'t [u8], cap_field: &'t str) -> Result<Self> {
        let whole = json::utf8(text_of(body)?)?;
        let text = whole.trim_ascii_start();
        let mut reader = Reader {
            format,
            tokens: tokens(text),
            object: Self {
                text,
                members: Vec::new(),
                input: Input::default(),
            },
        };
        let Some(Token::Open(b'{')) = reader.tokens.next() else {
            return Err(Unreadable::NotAnObject);
        };
        reader.read_members(None, &settings::of(format, cap_field), 1)?;
        serde_json::from_str::<IgnoredAny>(whole)?;
        Ok(reader.object)
    }

    /// Also one that is `null`.
    pub fn member(&self, outer: Option<&str>, name: &str) -> Option<&Member<'t>> {
        self.members
            .iter()
            .find(|it| it.outer == outer && it.setting.spellings[0] == name)
    }

    /// A member of the body itself. `null` is absent.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.member(None, name).map_or(Ok(None), Member::get)
    }

    /// Those that are not `null`.
    pub fn each(&self, is_kind: fn(Kind) -> bool) -> impl Iterator<Item = &Member<'t>> {
        self.members
            .iter()
            .filter(move |it| is_kind(it.setting.kind) && it.value != "null")
    }

    pub fn caps(&self) -> impl Iterator<Item = &Member<'t>> {
        self.each(|kind| matches!(kind, Kind::Cap))
    }
}

impl Member<'_> {
    pub fn get<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        serde_json::from_str(self.value).map_err(|_| Unreadable::Mistyped(self.setting.name))
    }

    /// `None` for 0 and -1, which mean "as much as it takes" to some servers. So does any negative
    /// number to Ollama.
    pub fn count(&self) -> Result<Option<u64>> {
        let name = self.setting.name;
        match self.get::<f64>()? {
            Some(count) if count.fract() != 0.0 || count < -1.0 && name != "num_predict" => {
                Err(Unreadable::Mistyped(name))
            }
            count => Ok(count
                .filter(|&count| count >= 1.0)
                .map(|count| count as u64)),
        }
    }
}

/// It runs before the text is known to be JSON, and makes nothing of what is not.
struct Reader<'t> {
    format: Format,
    tokens: Tokens<'t>,
    object: Object<'t>,
}

impl<'t> Reader<'t> {
    /// Reads an object to its end.
    fn read_members(
        &mut self,
        outer: Option<&'static str>,
        settings: &[Setting<'t>],
        depth: usize,
    ) -> Result<()> {
        let mut name = FoldedName::default();
        let mut met = vec![false; settings.len()];
        // Most names are told from all settings by their length.
        let lengths = spellings(settings).fold(0_u64, |lengths, (_, it)| lengths | 1 << it.len());
        while let Some(Token::Name(quoted)) = self.tokens.next() {
            let name = name.fold(quoted);
            let is_it = |(_, it): &(usize, &str)| it.as_bytes().eq_ignore_ascii_case(name);
            let found = match lengths >> name.len() & 1 {
                0 => None,
                _ => spellings(settings).find(is_it),
            };
            let Some((index, spelling)) = found else {
                let place = Place::in_body(self.format, name);
                self.object.input.read(&mut self.tokens, place, depth)?;
                continue;
            };
            let setting = settings[index];
            if std::mem::replace(&mut met[index], true) {
                return Err(Unreadable::Repeated(setting.name));
            }
            // Go reads a name in any case, and other servers would pass over it.
            if !serde_json::from_str::<String>(quoted).is_ok_and(|it| it == spelling) {
                return Err(Unreadable::Mistyped(setting.name));
            }
            self.read_setting(outer, setting, depth)?;
        }
        Ok(())
    }

    fn read_setting(
        &mut self,
        outer: Option<&'static str>,
        setting: Setting<'t>,
        depth: usize,
    ) -> Result<()> {
        let text = self.object.text;
        let rest = text[self.tokens.end()..].trim_start_matches([' ', '\t', '\r', '\n', ':']);
        let start = text.len() - rest.len();
        let mut length = 0;
        match (setting.kind, rest.as_bytes()) {
            (Kind::Object(inner) | Kind::Objects(inner), [b'{', ..]) => {
                self.tokens.next();
                self.read_members(Some(setting.name), inner, depth + 1)?;
            }
            (Kind::Objects(inner), [b'[', ..]) => self.read_list(setting.name, inner, depth + 1)?,
            (Kind::Object(_), _) if !rest.starts_with("null") => {
                return Err(Unreadable::Mistyped(setting.name));
            }
            (Kind::Input, _) => {
                length = (self.object.input).read(&mut self.tokens, Place::Content, depth)?;
            }
            _ => _ = Input::default().read(&mut self.tokens, Place::Data, depth)?,
        }
        if self.object.members.len() == MAX_MEMBERS {
            return Err(Unreadable::Repeated(setting.name));
        }
        self.object.members.push(Member {
            outer,
            setting,
            value: text.get(start..self.tokens.end()).unwrap_or_default(),
            length,
        });
        Ok(())
    }

    fn read_list(&mut self, name: &'static str, inner: &[Setting<'t>], depth: usize) -> Result<()> {
        self.tokens.next();
        for _ in 0..MAX_MEMBERS {
            match self.tokens.next() {
                None | Some(Token::Close) => return Ok(()),
                Some(Token::Open(b'{')) => self.read_members(Some(name), inner, depth + 1)?,
                Some(Token::Open(_)) => break,
                Some(_) => {}
            }
        }
        Err(Unreadable::Mistyped(name))
    }
}

/// Each with the index of its setting.
fn spellings<'w>(settings: &[Setting<'w>]) -> impl Iterator<Item = (usize, &'w str)> {
    let indexed = settings.iter().enumerate();
    indexed.flat_map(|(index, it)| it.spellings.map(|spelling| (index, spelling)))
}
