//! A call's input: how many tokens the body shows, and what else the provider will add.
//!
//! A value is known by its place as well as its looks, or a prompt could pose as a file, and the
//! arguments of a tool as a link to one.

use crate::estimate::Estimate;
use crate::{CacheLife, Format, SearchSize, Service};
use limit_id_identity::body::Result;
use limit_id_identity::body::json::{FoldedName, Name, Parser, Value};

/// The tokens of an image or a file that the request holds.
const INLINE_FILE: u64 = 1000;
pub const MAX_OTHER_MODELS: usize = 32;

#[derive(Default)]
pub struct Input {
    pub estimate: Estimate,
    pub is_partly_unseen: bool,
    pub has_inline_document: bool,
    pub has_provider_tools: bool,
    /// Its cache, its search and whether it speaks.
    pub service: Service,
    /// Those of its fallbacks and tools. Any after the first that is too many are left out.
    pub other_models: Vec<String>,
}

/// What a value is, by the names that lead to it. A list's elements stand in the list's place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// Messages and their parts.
    Content,
    /// The user's own JSON, such as a schema or a tool's arguments. The model reads it as text.
    Data,
    /// An item of the Responses API's input.
    Item,
    ItemType,
    /// A fallback, or a tool's own model: its name, or an object with that.
    OtherModel,
    /// A file: its bytes, its URL, or an object with either.
    File,
    /// The same, but a string here is a title.
    Source,
    /// A file's bytes, or text.
    Bytes,
    /// The name of something that the provider keeps.
    Stored,
    Tool,
    ToolType,
    /// Each of its members is a kind of tool.
    GeminiTool,
    ProviderTool,
    WebSearch,
    SearchSize,
    /// A request to cache the input so far.
    Cache,
    CacheLife,
    /// What the model is to answer with.
    Modality,
}

impl Place {
    /// Of a member of the body itself. `name` is in lower case.
    #[inline]
    pub fn in_body(format: Format, name: &[u8]) -> Self {
        match (format, name) {
            (Format::Responses | Format::Compaction, b"input") => Self::Item,
            (Format::Responses, b"prompt") => Self::Stored,
            (Format::Gemini, b"tools") => Self::GeminiTool,
            (_, b"input") => Self::Content,
            // The body's own `model` is a setting, so this one stands in another setting.
            (_, b"model" | b"models" | b"fallbacks") => Self::OtherModel,
            (
                _,
                b"previous_response_id"
                | b"previous_request_id"
                | b"conversation"
                | b"conversation_id"
                | b"thread"
                | b"resumption"
                | b"container"
                | b"context_id"
                | b"agent_id"
                | b"prompt_id"
                | b"promptvariables"
                | b"preset",
            ) => Self::Stored,
            (_, b"modalities" | b"responsemodalities" | b"response_modalities") => Self::Modality,
            (
                _,
                b"web_search_options"
                | b"search_parameters"
                | b"search_settings"
                | b"enable_search",
            ) => Self::WebSearch,
            (
                _,
                b"mcp_servers" | b"plugins" | b"connectors" | b"data_sources" | b"compound_custom",
            ) => Self::ProviderTool,
            _ => Self::in_content(name),
        }
    }

    #[inline]
    fn in_content(name: &[u8]) -> Self {
        match name {
            b"image" | b"images" | b"image_url" | b"audio" | b"audio_url" | b"input_audio"
            | b"video" | b"video_url" | b"document_url" | b"file" | b"file_url" | b"file_data"
            | b"filedata" | b"mask" => Self::File,
            b"source" => Self::Source,
            b"data"
            | b"url"
            | b"bytes"
            | b"blob"
            | b"result"
            | b"base64"
            | b"b64_json"
            | b"image_base64"
            | b"video_base64"
            | b"inputimage"
            | b"bytesbase64encoded"
            | b"multimodal_data" => Self::Bytes,
            b"file_id" | b"file_ids" | b"file_uri" | b"fileuri" | b"gcsuri" | b"s3location"
            | b"cached_content" | b"cachedcontent" => Self::Stored,
            b"tools" => Self::Tool,
            b"cache_control"
            | b"cachepoint"
            | b"prompt_cache_options"
            | b"prompt_cache_breakpoint" => Self::Cache,
            b"input" | b"args" | b"arguments" | b"response" | b"json" | b"parameters"
            | b"properties" | b"schema" | b"metadata" | b"annotations" | b"citations" => Self::Data,
            _ => Self::Content,
        }
    }

    /// Of a member of an object in this place.
    #[inline]
    fn inside(self, name: &[u8]) -> Self {
        match (self, name) {
            (Self::Data, _) => Self::Data,
            (Self::File | Self::Source, b"url" | b"uri") => Self::File,
            (Self::File, b"id") => Self::Stored,
            (Self::Item, b"type") => Self::ItemType,
            (Self::Tool | Self::OtherModel, b"model") => Self::OtherModel,
            (Self::Tool, b"type") => Self::ToolType,
            (Self::Tool, b"tools" | b"environment") => Self::Tool,
            (Self::Tool, b"systemtool") => Self::ProviderTool,
            (Self::Tool, b"cache_control" | b"cachepoint") => Self::Cache,
            (Self::Tool | Self::WebSearch, b"search_context_size") => Self::SearchSize,
            (Self::Cache, b"ttl") => Self::CacheLife,
            (Self::Tool, _) => Self::Data,
            (
                Self::GeminiTool,
                b"functiondeclarations"
                | b"function_declarations"
                | b"computeruse"
                | b"computer_use",
            ) => Self::Data,
            (Self::GeminiTool, _)
                if name.starts_with(b"googlesearch") || name.starts_with(b"google_search") =>
            {
                Self::WebSearch
            }
            (Self::GeminiTool, _) => Self::ProviderTool,
            _ => Self::in_content(name),
        }
    }
}

impl Input {
    /// Reads a member of the body itself. Gives its length, if it is a list.
    #[inline(always)]
    pub fn read<'t>(
        &mut self,
        parser: &mut Parser<'t, '_>,
        value: Value<'t>,
        place: Place,
    ) -> Result<usize> {
        match value {
            Value::Array => return self.read_list(parser, place),
            Value::Object => self.read_object(parser, place)?,
            Value::String(quoted) => self.add_string(place, quoted),
            Value::Bare("true") => self.note(place),
            Value::Bare(_) => {}
        }
        Ok(0)
    }

    /// A name or a number counts as a token, which is about what a chat's template adds.
    #[inline(always)]
    fn read_inner<'t>(
        &mut self,
        parser: &mut Parser<'t, '_>,
        value: Value<'t>,
        place: Place,
    ) -> Result<()> {
        match value {
            Value::Array => _ = self.read_list(parser, place)?,
            Value::Object => self.read_object(parser, place)?,
            Value::String(quoted) => self.add_string(place, quoted),
            Value::Bare(_) => self.estimate.add_tokens(1),
        }
        Ok(())
    }

    fn read_list(&mut self, parser: &mut Parser<'_, '_>, place: Place) -> Result<usize> {
        parser.each_element(|parser, value| self.read_inner(parser, value, place))
    }

    fn read_object(&mut self, parser: &mut Parser<'_, '_>, place: Place) -> Result<()> {
        self.note(place);
        let mut folded = FoldedName::default();
        let (mut has_id, mut has_substance) = (false, false);
        let identify = |name: Name<'_>| {
            let folded = folded.fold(name);
            if place == Place::Item {
                has_id |= folded == b"id";
                has_substance |= !matches!(folded, b"id" | b"type" | b"status" | b"summary");
            }
            (1 + name.text.len() as u64 / 12, place.inside(folded))
        };
        parser.each_member(identify, |parser, (tokens, place), value| {
            self.estimate.add_tokens(tokens);
            self.read_inner(parser, value, place)
        })?;
        // Such an item stands for one that the provider keeps.
        self.is_partly_unseen |= has_id && !has_substance;
        Ok(())
    }

    /// There is something in this place.
    #[inline]
    fn note(&mut self, place: Place) {
        match place {
            Place::Stored => self.is_partly_unseen = true,
            Place::ProviderTool => self.has_provider_tools = true,
            Place::WebSearch => {
                self.has_provider_tools = true;
                self.service.search.get_or_insert_default();
            }
            Place::Cache => self.service.cache = self.service.cache.max(CacheLife::Minutes),
            _ => {}
        }
    }

    #[inline]
    fn add_string(&mut self, place: Place, quoted: &str) {
        let text = &quoted.as_bytes()[1..quoted.len() - 1];
        match place {
            _ if text.is_empty() => return,
            Place::File if is_link(text) => self.is_partly_unseen = true,
            Place::File | Place::Bytes if is_base64(text) => return self.add_file(text),
            Place::ItemType => self.is_partly_unseen |= stands_for_other_items(text),
            Place::OtherModel => self.add_model(quoted),
            Place::ToolType if text.starts_with(b"web_search") => self.note(Place::WebSearch),
            Place::ToolType => self.has_provider_tools |= !is_run_by_client(text),
            Place::SearchSize => self.service.search = Some(search_size(text)),
            Place::CacheLife => self.service.cache = self.service.cache.max(cache_life(text)),
            Place::Modality => self.service.speaks |= text.eq_ignore_ascii_case(b"audio"),
            _ => self.note(place),
        }
        self.estimate.add_text(text);
    }

    #[cold]
    fn add_model(&mut self, quoted: &str) {
        if self.other_models.len() <= MAX_OTHER_MODELS {
            let name = serde_json::from_str(quoted).unwrap_or_default();
            self.other_models.push(name);
        }
    }

    /// `start` is the start of its base64.
    pub fn add_file(&mut self, start: &[u8]) {
        // A data URL, PNG, JPEG and GIF. WebP starts as a sound may.
        const IMAGES: [&[u8]; 5] = [b"data:image", b"iVBOR", b"/9j/", br"\/9j", b"R0lGOD"];
        let is_image = IMAGES.iter().any(|magic| start.starts_with(magic))
            || start.starts_with(b"UklGR") && start.get(12..16) == Some(b"RUJQ");
        self.has_inline_document |= !is_image;
        self.estimate.add_tokens(INLINE_FILE);
    }
}

/// A type that is spelled with escapes may be any.
fn stands_for_other_items(kind: &[u8]) -> bool {
    kind.starts_with(b"compaction") || kind == b"item_reference" || kind.contains(&b'\\')
}

fn search_size(name: &[u8]) -> SearchSize {
    match name {
        b"low" => SearchSize::Low,
        b"medium" => SearchSize::Medium,
        _ => SearchSize::High,
    }
}

fn cache_life(ttl: &[u8]) -> CacheLife {
    match ttl {
        [.., b'm'] => CacheLife::Minutes,
        b"1h" => CacheLife::Hour,
        _ => CacheLife::HalfDay,
    }
}

/// Any scheme but `data:`. Base64 has no colon.
fn is_link(text: &[u8]) -> bool {
    let start = &text[..text.len().min(16)];
    start.contains(&b':') && !start.starts_with(b"data:")
}

/// Also as a data URL.
fn is_base64(text: &[u8]) -> bool {
    const SHORTEST: usize = 62;
    // Some encoders escape the `+`, `/` and `=` of base64.
    let is_sign = |at: usize| {
        matches!(
            text[at..],
            [_, _, b'0', b'0', b'2' | b'3', b'a'..=b'f' | b'A'..=b'F', ..]
        )
    };
    text.len() > SHORTEST
        && !is_link(text)
        && text.is_ascii()
        && memchr::memchr(b' ', text).is_none()
        && memchr::memmem::find_iter(text, br"\u").all(is_sign)
}

/// Providers keep adding tools of their own, so any other type is taken for one.
fn is_run_by_client(tool: &[u8]) -> bool {
    const DATED: [&[u8]; 5] = [
        b"bash_",
        b"text_editor_",
        b"memory_",
        b"computer",
        b"browser_",
    ];
    matches!(
        tool,
        b"function"
            | b"custom"
            | b"namespace"
            | b"apply_patch"
            | b"local_shell"
            | b"shell"
            | b"local"
    ) || DATED.iter().any(|start| tool.starts_with(start))
}
