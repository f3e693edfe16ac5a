use sfv::{List, ListEntry, Parameters, Parser};

use crate::Headers;

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Response {
    #[track_caller]
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    /// A header that must be there, and hold a whole number.
    #[track_caller]
    pub fn number(&self, name: &str) -> i64 {
        match self.header(name).map(str::parse) {
            Some(Ok(number)) => number,
            _ => panic!("no number in {name}: {:?}", self.headers),
        }
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        let text = self.text();
        serde_json::from_str(text).expect(text)
    }

    /// The zone that the response names as refusing.
    pub fn refused_by(&self) -> Option<&str> {
        self.header("X-RateLimit-Name")
    }

    /// The members of `RateLimit` or `RateLimit-Policy`, read as a structured-field list.
    #[track_caller]
    pub fn policies(&self, header: &str) -> Vec<Policy> {
        let field = self.header(header).unwrap_or_default();
        let list: List = Parser::new(field).parse().expect(field);
        let to_policy = |entry| match entry {
            ListEntry::Item(item) => Policy {
                name: item.bare_item.as_string().expect(field).to_string(),
                parameters: item.params,
            },
            ListEntry::InnerList(_) => panic!("an inner list in {header}: {field}"),
        };
        list.into_iter().map(to_policy).collect()
    }

    pub fn policy_names(&self, header: &str) -> Vec<String> {
        let policies = self.policies(header);
        policies.into_iter().map(|policy| policy.name).collect()
    }

    #[track_caller]
    pub fn policy(&self, header: &str, name: &str) -> Policy {
        let mut policies = self.policies(header).into_iter();
        match policies.find(|policy| policy.name == name) {
            Some(policy) => policy,
            None => panic!("{header} does not list {name}: {:?}", self.headers),
        }
    }

    /// What `RateLimit` says is left of a zone.
    #[track_caller]
    pub fn remaining(&self, zone: &str) -> i64 {
        self.policy("RateLimit", zone).integer("r").unwrap()
    }
}

/// One member of `RateLimit` or `RateLimit-Policy`.
#[derive(Debug)]
pub struct Policy {
    pub name: String,
    parameters: Parameters,
}

impl Policy {
    pub fn integer(&self, parameter: &str) -> Option<i64> {
        let value = self.parameters.get(sfv::key_ref(parameter))?;
        Some(value.as_integer().expect("an integer").into())
    }

    pub fn string(&self, parameter: &str) -> Option<&str> {
        let value = self.parameters.get(sfv::key_ref(parameter))?;
        Some(value.as_string().expect("a string").as_str())
    }
}
