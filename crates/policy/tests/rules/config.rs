//! Reads a small dialect of nginx's: one directive or brace on each line, and no quotes.

use limit_id_identity::Secret;
use limit_id_policy::config::*;
use std::cell::{Cell, RefCell};
use std::path::PathBuf;

#[derive(Default)]
pub struct Names {
    line: Cell<usize>,
    pub variables: RefCell<Vec<String>>,
}

impl Host for Names {
    fn place(&self) -> Place {
        Place(format!("line {}", self.line.get()))
    }

    fn variable(&self, name: &str) -> Result<Variable, Error> {
        let mut known = self.variables.borrow_mut();
        if !known.iter().any(|known| known == name) {
            known.push(name.to_owned());
        }
        Ok(Variable(
            known.iter().position(|known| known == name).unwrap(),
        ))
    }

    fn is_derived(&self, variable: Variable) -> bool {
        self.variables.borrow()[variable.0].starts_with("mapped")
    }

    /// Only variables, one after the other.
    fn script(&self, text: &str) -> Result<Template, Error> {
        Ok(Template::Script(
            0,
            text.split('$')
                .skip(1)
                .map(|name| self.variable(name))
                .collect::<Result<_, _>>()?,
        ))
    }

    fn config_path(&self, path: &str) -> PathBuf {
        path.into()
    }

    fn min_zone_size(&self) -> usize {
        32 << 10
    }
}

pub struct Config {
    pub names: Names,
    pub linked: Linked,
    /// Each by the word before its brace.
    blocks: Vec<(String, Block)>,
}

impl Config {
    pub fn new(text: &str) -> Self {
        Self::read(text).unwrap()
    }

    /// The message, and the line that it blames.
    pub fn error(text: &str) -> String {
        match Self::read(text) {
            Err(Error::Message(message, place)) => format!("{message} in {}", place.unwrap()),
            _ => panic!("no message for {text}"),
        }
    }

    fn read(text: &str) -> Result<Self, Error> {
        let (names, mut keys, mut lines) =
            (Names::default(), Keys::default(), Directives::default());
        // Each with the index of its outer block.
        let mut blocks = vec![(
            "http".to_owned(),
            0,
            Block::default(),
            Surroundings::default(),
        )];
        let mut current = 0;
        for line in text.lines() {
            names.line.set(names.line.get() + 1);
            let words: Vec<_> = line.trim_end_matches(';').split_whitespace().collect();
            let (_, outer, block, around) = &mut blocks[current];
            match words[..] {
                ["limit_id_key", ref words @ ..] => keys.read(&names, words).map(drop),
                ["limit_id_field", ref words @ ..] => {
                    Field::read(&names, words).map(|it| keys.fields.push(it))
                }
                ["limit_id_zone", ref words @ ..] => lines.read_zone(&names, words).map(drop),
                ["limit_id", ref words @ ..] => lines.read_limit(&names, block, words),
                ["limit_id_status", ref words @ ..] => block.settings.read_status(words),
                ["limit_id_stock_rules", ref words @ ..] => block.settings.read_stock_rules(words),
                ["limit_id_jwt"] => {
                    let address = names.variable("binary_remote_addr")?;
                    around.address_variables = Some([address; 2]);
                    continue;
                }
                ["limit_id_dry_run", ref words @ ..] => block.settings.read_dry_run(words),
                ["auth_request_set", name] => names
                    .variable(&name[1..])
                    .map(|it| around.filled_by_auth.push(it)),
                [name, "{"] => {
                    let (is_location, is_part_of_location) = (name != "server", name == "if");
                    let around = Surroundings {
                        is_location,
                        is_part_of_location,
                        ..Surroundings::default()
                    };
                    blocks.push((name.to_owned(), current, Block::default(), around));
                    current = blocks.len() - 1;
                    continue;
                }
                ["}"] => {
                    current = *outer;
                    continue;
                }
                _ => panic!("unknown line: {line}"),
            }
            .map_err(|error| error.at(&names.place()))?;
        }
        keys.check()?;
        let linked = lines.link(&names, &keys, &Keying::new(Secret([7; 32]), false))?;
        let mut merged: Vec<(String, Block)> = Vec::new();
        for (name, outer, mut block, around) in blocks {
            merged
                .get(outer)
                .map(|(_, outer)| block.merge(outer, &linked, around))
                .transpose()?;
            merged.push((name, block));
        }
        Ok(Self {
            names,
            linked,
            blocks: merged,
        })
    }

    pub fn block(&self, name: &str) -> &Block {
        &self
            .blocks
            .iter()
            .find(|(known, _)| known == name)
            .unwrap()
            .1
    }

    pub fn zones(&self, block: &str) -> Vec<&str> {
        self.block(block)
            .limits()
            .map(|limit| &*limit.zone.name)
            .collect()
    }
}
