//! A call's body in JSON. One pass finds its settings and weighs the rest as input, so no shape of
//! body is much dearer to read than prose is.
//!
//! Each setting must stand once and have its type, or the server might read another.

use crate::Format;
use crate::input::{Input, Place};
use crate::settings::{self, Kind, Setting};
use limit_id_identity::body::json::{self, FoldedName, Name, Parser, Value};
use limit_id_identity::body::{Result, Unreadable, text_of};
use serde::de::DeserializeOwned;

/// Only a list of objects can have so many settings.
const MAX_MEMBERS: usize = 100;

pub struct Object<'t> {
    /// From its `{`.
    pub text: &'t str,
    pub members: Vec<Member<'t>>,
    pub input: Input,
    format: Format,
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
        json::parse(json::utf8(text_of(body)?)?, |parser, value| {
            let Value::Object = value else {
                return Err(Unreadable::NotAnObject);
            };
            let mut object = Self {
                text: parser.rest(),
                members: Vec::new(),
                input: Input::default(),
                format,
            };
            object.read_members(parser, None, &settings::of(format, cap_field))?;
            Ok(object)
        })
        .map_err(|why| {
            if body.trim_ascii().is_empty() {
                Unreadable::NotAnObject
            } else {
                why
            }
        })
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
        /// No setting is nearly so long, and serde_json's error would spell all of it out.
        const LONGEST: usize = 4096;
        let value = Some(self.value).filter(|value| value.len() <= LONGEST);
        let read = value.and_then(|value| serde_json::from_str(value).ok());
        read.ok_or(Unreadable::Mistyped(self.setting.name))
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

enum Role {
    Input(Place),
    Setting { index: usize, is_exact: bool },
}

impl<'t> Object<'t> {
    fn read_members(
        &mut self,
        parser: &mut Parser<'t, '_>,
        outer: Option<&'static str>,
        settings: &[Setting<'t>],
    ) -> Result<()> {
        let mut met = vec![false; settings.len()];
        // A bit for each setting that has this outline.
        let mut candidates = [0_u32; OUTLINES];
        for (index, setting) in settings.iter().enumerate() {
            for spelling in setting.spellings {
                candidates[outline(spelling.as_bytes())] |= 1 << index;
            }
        }
        let (format, mut folded) = (self.format, FoldedName::default());
        let identify = |name: Name<'_>| {
            let folded = folded.fold(name);
            let mut candidates = candidates[outline(folded)];
            while candidates != 0 {
                let index = candidates.trailing_zeros() as usize;
                let spellings = settings[index].spellings;
                if spellings
                    .iter()
                    .any(|it| it.as_bytes().eq_ignore_ascii_case(folded))
                {
                    let is_exact = spellings.iter().any(|it| name.letters().eq(it.chars()));
                    return Role::Setting { index, is_exact };
                }
                candidates &= candidates - 1;
            }
            Role::Input(Place::in_body(format, folded))
        };
        parser.each_member(identify, |parser, role, value| match role {
            Role::Input(place) => self.input.read(parser, value, place).map(drop),
            Role::Setting { index, is_exact } => {
                let setting = settings[index];
                if std::mem::replace(&mut met[index], true) || self.members.len() >= MAX_MEMBERS {
                    return Err(Unreadable::Repeated(setting.name));
                }
                // Go reads a name in any case, and other servers would pass over it.
                if !is_exact {
                    return Err(Unreadable::Mistyped(setting.name));
                }
                self.read_setting(parser, value, outer, setting)
            }
        })
    }

    #[cold]
    fn read_setting(
        &mut self,
        parser: &mut Parser<'t, '_>,
        value: Value<'t>,
        outer: Option<&'static str>,
        setting: Setting<'t>,
    ) -> Result<()> {
        let (name, start, mut length) = (setting.name, parser.rest(), 0);
        match (setting.kind, value) {
            (Kind::Object(inner) | Kind::Objects(inner), Value::Object) => {
                self.read_members(parser, Some(name), inner)?;
            }
            (Kind::Objects(inner), Value::Array) => {
                let mut room = 0..MAX_MEMBERS;
                let place = Place::in_body(self.format, name.as_bytes());
                parser.each_element(|parser, value| match value {
                    _ if room.next().is_none() => Err(Unreadable::Mistyped(name)),
                    Value::Object => self.read_members(parser, Some(name), inner),
                    Value::String(_) => self.input.read(parser, value, place).map(drop),
                    _ => parser.skip(value),
                })?;
            }
            (Kind::Object(_), Value::Bare("null")) => {}
            (Kind::Object(_), _) => return Err(Unreadable::Mistyped(name)),
            (Kind::Input, _) => length = self.input.read(parser, value, Place::Content)?,
            _ => parser.skip(value)?,
        }
        let value = match value {
            Value::String(text) | Value::Bare(text) => text,
            Value::Array | Value::Object => &start[..start.len() - parser.rest().len()],
        };
        self.members.push(Member {
            outer,
            setting,
            value,
            length: length as u64,
        });
        Ok(())
    }
}

const OUTLINES: usize = 128;

/// A number that few names share, by which nearly all others are told from the settings.
fn outline(name: &[u8]) -> usize {
    let letter = |it: Option<&u8>| usize::from(it.map_or(0, |letter| letter & 0x1f));
    (name.len() * 61 + letter(name.first()) * 7 + letter(name.last())) % OUTLINES
}
