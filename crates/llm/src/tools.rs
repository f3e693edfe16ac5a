//! The tools that a provider has run for a call, where only its output shows them.

use crate::figures::{Figures, count_in};
use crate::names::{Figure, Name};
use crate::receipt::{Item, Receipt, Step};

/// The one that OpenAI's tool takes unless the request names another.
const IMAGE_MODEL: &str = "gpt-image-1";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Runs {
    searches: u32,
    file_searches: u32,
    code: u32,
    images: u32,
    others: u32,
}

#[derive(Clone, Copy, Default)]
struct Grounding {
    queries: u32,
    has_web: bool,
    has_maps: bool,
}

/// One of Groq's. A stream has each twice, the second time with its output.
#[derive(Clone, Copy, Default)]
struct Executed {
    is_search: bool,
    has_output: bool,
}

#[derive(Default)]
pub struct Tools {
    pub has_run: bool,
    /// By a stream's events.
    streamed: Runs,
    /// By the whole output, which the last event repeats.
    listed: Option<Runs>,
    /// Looks at a page that a search has found, which OpenAI lists as searches and does not bill.
    page_views: u32,
    executed: Executed,
    grounding: Grounding,
    /// In this document. A stream may repeat them.
    queries: u32,
    /// As `tool_usage` states them.
    searches: Option<u64>,
    image_usage: Option<Box<Figures>>,
    image_model: String,
}

fn count(counter: &mut u32) {
    *counter = counter.saturating_add(1);
}

/// A `path` here is without the `response` that a stream wraps it in.
impl Tools {
    pub fn note_start_of(&mut self, path: &[Name]) {
        use Name::*;
        match path {
            [Output] => (self.listed, self.page_views) = (None, 0),
            [Choices, .., Grounding, Sources, Element, Web] => self.grounding.has_web = true,
            [Choices, .., Grounding, Sources, Element, Maps] => self.grounding.has_maps = true,
            [Choices, _, Text, _, Element, Code] => self.has_run = true,
            [Choices, _, _, ExecutedTools, Element] => {
                self.end_executed();
                self.has_run = true
            }
            _ => {}
        }
    }

    pub fn note_word(&mut self, path: &[Name], word: &[u8]) {
        use Name::*;
        match (path, word) {
            ([Type], b"response.web_search_call.in_progress") => count(&mut self.streamed.searches),
            ([Type], b"response.file_search_call.in_progress") => {
                count(&mut self.streamed.file_searches)
            }
            ([Type], b"response.code_interpreter_call.in_progress") => {
                count(&mut self.streamed.code)
            }
            ([Type], b"response.image_generation_call.in_progress") => {
                count(&mut self.streamed.images)
            }
            ([Item, Type] | [_, Item, Type] | [Text, Element, Type], _) => {
                self.has_run |= matches!(
                    word,
                    b"server_tool_use"
                        | b"mcp_tool_use"
                        | b"mcp_call"
                        | b"web_search_call"
                        | b"x_search_call"
                        | b"file_search_call"
                        | b"code_interpreter_call"
                        | b"image_generation_call"
                )
            }
            ([Output, Element, Type], _) => {
                let listed = self.listed.get_or_insert_default();
                match word {
                    b"web_search_call" | b"x_search_call" => count(&mut listed.searches),
                    b"file_search_call" => count(&mut listed.file_searches),
                    b"code_interpreter_call" => count(&mut listed.code),
                    b"image_generation_call" => count(&mut listed.images),
                    _ => {}
                }
            }
            ([Output, Element, Action, Type], b"open_page" | b"find" | b"find_in_page") => {
                count(&mut self.page_views)
            }
            ([Tools, Element, Model], _) => self.image_model = String::from_utf8_lossy(word).into(),
            (
                [Choices, _, _, ExecutedTools, Element, Type | Called],
                b"search" | b"browser_search" | b"browser.search",
            ) => self.executed.is_search = true,
            ([Choices, _, _, ExecutedTools, Element, Output], _) => self.executed.has_output = true,
            ([Choices, _, Grounding, Queries, Element], [_, ..]) => {
                count(&mut self.queries);
                self.grounding.queries = self.grounding.queries.max(self.queries);
                self.has_run = true;
            }
            _ => {}
        }
    }

    /// For a path inside `tool_usage`.
    pub fn note_bare(&mut self, path: &[Name], text: &[u8]) {
        match path {
            [Name::Web, Name::Figure(Figure::Searches)] => self.searches = count_in(text),
            [Name::ImageTool, rest @ ..] if text != b"0" => {
                self.image_usage
                    .get_or_insert_default()
                    .note_bare(rest, text);
            }
            _ => {}
        }
    }

    pub fn end_document(&mut self) {
        self.queries = 0;
        self.end_executed();
    }

    fn end_executed(&mut self) {
        let Executed {
            is_search,
            has_output,
        } = std::mem::take(&mut self.executed);
        if has_output {
            count(if is_search {
                &mut self.streamed.searches
            } else {
                &mut self.streamed.others
            });
        }
    }

    /// A count that the usage has stated comes first.
    pub fn add_to(&self, receipt: &mut Receipt, stated: &Figures) {
        let runs = self.listed.unwrap_or(self.streamed);
        let fees = &mut receipt.own.amounts;
        fees[Item::FileSearch] = stated
            .get(Figure::FileSearches)
            .unwrap_or(runs.file_searches.into());
        // All runs of a call share a container.
        fees[Item::CodeSession] = stated
            .get(Figure::CodeRuns)
            .unwrap_or(runs.code.into())
            .min(1);
        fees[Item::OtherTool] = runs.others.into();

        let Grounding {
            mut queries,
            has_web,
            has_maps,
        } = self.grounding;
        if has_maps {
            let on_maps = if has_web {
                0
            } else {
                std::mem::take(&mut queries)
            };
            fees[Item::Maps] = on_maps.max(1).into();
        }
        receipt.is_grounded = queries > 0 || has_maps;
        let seen = u64::from(runs.searches.saturating_sub(self.page_views)) + u64::from(queries);
        let on_web = stated
            .get(Figure::Searches)
            .or(self.searches.filter(|&it| it > 0));
        receipt.searches = on_web
            .map(|count| count + stated.count(Figure::OtherSearches))
            .or((seen > 0).then_some(seen));

        match &self.image_usage {
            Some(figures) if !figures.is_empty() => {
                let model = Some(&self.image_model[..]).filter(|it| !it.is_empty());
                receipt.image_tool = Some(Step {
                    model: model.unwrap_or(IMAGE_MODEL).to_owned(),
                    input: figures.usage().input,
                    amounts: figures.tokens(),
                })
            }
            _ => fees[Item::OtherTool] += u64::from(runs.images),
        }
    }
}
