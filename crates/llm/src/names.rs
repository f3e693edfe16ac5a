//! The names that providers give to the members of a response, as far as they matter.

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Name {
    #[default]
    Other,
    /// In the place of a name, for an array.
    Element,
    Text,

    Usage,
    GeminiUsage,
    /// An object in a usage that holds more of its figures.
    Details,
    InputDetails,
    OutputDetails,
    CachedDetails,
    Billed,
    Figure(Figure),
    /// Ollama's stand at the top.
    TopFigure(Figure),
    /// Tokens of one medium. Their place says whether they are input or output.
    Tokens(Medium),
    /// Gemini's list of such tokens, each as a `Modality` and a `Count`.
    Media(Side),
    Modality,
    Count,
    /// Bedrock's list of cache writes, each with its `Lifetime`.
    Writes,
    Lifetime,
    CacheType,
    OwnKey,

    /// The list of a call's steps, each of which has a usage.
    Steps,
    Breakdown,
    ToolUsage,
    ImageTool,

    /// An object that holds `Spare` figures.
    Metrics,
    Spare(Spare),

    Message,
    Response,
    Delta,
    Groq,
    Choices,
    Output,
    /// A block of an Anthropic stream, or an item of an OpenAI one.
    Item,
    Action,
    Tools,
    ExecutedTools,
    Called,
    Code,
    Grounding,
    Queries,
    Sources,
    Web,
    Maps,
    Feedback,
    Blocked,
    Trace,
    Performance,

    Type,
    Finish,
    Error,
    Model,
    Tier,
    Speed,
    Region,
    SearchSize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Figure {
    /// With what was cached.
    Prompt,
    ToolPrompt,
    /// Without `CacheReads` and `CacheWrites`, where a usage has those.
    Input,
    CacheReads,
    CacheWrites,
    /// Parts of `Prompt` or `Input`.
    CachedPart,
    WrittenPart,
    HourWrites,
    HalfDayWrites,
    /// With what was cached of each.
    AudioInput,
    ImageInput,
    VideoInput,
    CachedAudio,
    CachedImage,
    Completion,
    Output,
    /// Not a part of the output, as `Reasoning` is.
    Thoughts,
    Reasoning,
    AudioOutput,
    ImageOutput,
    VideoOutput,
    Total,
    /// Cohere bills fewer tokens than it uses.
    BilledInput,
    BilledImageInput,
    BilledOutput,
    Citations,
    Seconds,
    Images,
    Queries,
    Searches,
    OtherSearches,
    FileSearches,
    CodeRuns,
    /// What the provider says that it has charged, and what a provider behind it has.
    Cost,
    CostInTicks,
    UpstreamCost,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Audio,
    Image,
    Video,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Input,
    Cached,
    Output,
}

/// Counts that Bedrock and llama.cpp state beside a usage, and that stand in where there is none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spare {
    /// Without what was cached.
    Input,
    CacheReads,
    CacheWrites,
    Output,
}

impl Name {
    #[inline]
    pub fn of(name: &[u8]) -> Self {
        use Figure::*;
        match name {
            b"content" | b"text" | b"arguments" | b"partial_json" | b"input" => Self::Text,
            b"thinking" | b"reasoning" | b"reasoning_content" | b"tool_plan" => Self::Text,
            b"refusal" | b"transcript" | b"generation" | b"completion" | b"outputText" => {
                Self::Text
            }

            b"usage" | b"meta" => Self::Usage,
            b"usageMetadata" => Self::GeminiUsage,
            b"tokens" | b"cache_creation" | b"cache_write_tokens_details" => Self::Details,
            b"cost_details" | b"server_tool_use" | b"server_tool_use_details" => Self::Details,
            b"server_side_tool_usage_details" | b"cache_creation_token_details" => Self::Details,
            b"prompt_tokens_details" | b"input_tokens_details" | b"input_token_details" => {
                Self::InputDetails
            }
            b"completion_tokens_details" | b"output_tokens_details" => Self::OutputDetails,
            b"cached_tokens_details" => Self::CachedDetails,
            b"billed_units" => Self::Billed,
            b"prompt_tokens" | b"promptTokenCount" => Self::Figure(Prompt),
            b"toolUsePromptTokenCount" => Self::Figure(ToolPrompt),
            b"input_tokens" | b"inputTokens" => Self::Figure(Input),
            b"cache_read_input_tokens" | b"cacheReadInputTokens" => Self::Figure(CacheReads),
            b"cache_creation_input_tokens" | b"cacheWriteInputTokens" => Self::Figure(CacheWrites),
            b"cached_tokens" | b"cachedContentTokenCount" => Self::Figure(CachedPart),
            b"prompt_cache_hit_tokens" | b"num_cached_tokens" => Self::Figure(CachedPart),
            b"cache_write_tokens" | b"cache_creation_tokens" => Self::Figure(WrittenPart),
            b"ephemeral_1h_input_tokens" => Self::Figure(HourWrites),
            b"ttl_12h_tokens" | b"ephemeral_12h_input_tokens" => Self::Figure(HalfDayWrites),
            b"completion_tokens" | b"candidatesTokenCount" => Self::Figure(Completion),
            b"output_tokens" | b"outputTokens" => Self::Figure(Output),
            b"thoughtsTokenCount" => Self::Figure(Thoughts),
            b"reasoning_tokens" | b"thinking_tokens" => Self::Figure(Reasoning),
            b"total_tokens" => Self::Figure(Total),
            b"citation_tokens" => Self::Figure(Citations),
            b"seconds" | b"prompt_audio_seconds" => Self::Figure(Seconds),
            b"images" => Self::Figure(Images),
            b"search_units" => Self::Figure(Queries),
            b"web_search_requests" | b"web_search_calls" => Self::Figure(Searches),
            b"num_search_queries" | b"num_requests" => Self::Figure(Searches),
            b"x_search_calls" => Self::Figure(OtherSearches),
            b"file_search_calls" => Self::Figure(FileSearches),
            b"code_interpreter_calls" => Self::Figure(CodeRuns),
            b"cost" | b"total_cost" | b"estimated_cost" => Self::Figure(Cost),
            b"cost_in_usd_ticks" => Self::Figure(CostInTicks),
            b"upstream_inference_cost" => Self::Figure(UpstreamCost),
            b"prompt_eval_count" => Self::TopFigure(Prompt),
            b"eval_count" => Self::TopFigure(Completion),
            b"audio_tokens" => Self::Tokens(Medium::Audio),
            b"image_tokens" | b"cached_image_tokens" => Self::Tokens(Medium::Image),
            b"video_tokens" => Self::Tokens(Medium::Video),
            b"promptTokensDetails" => Self::Media(Side::Input),
            b"cacheTokensDetails" => Self::Media(Side::Cached),
            b"candidatesTokensDetails" => Self::Media(Side::Output),
            b"modality" => Self::Modality,
            b"tokenCount" => Self::Count,
            b"cacheDetails" => Self::Writes,
            b"ttl" => Self::Lifetime,
            b"cache_type" => Self::CacheType,
            b"is_byok" => Self::OwnKey,

            b"iterations" | b"models" => Self::Steps,
            b"usage_breakdown" => Self::Breakdown,
            b"tool_usage" => Self::ToolUsage,
            b"image_gen" => Self::ImageTool,

            b"amazon-bedrock-invocationMetrics" | b"timings" => Self::Metrics,
            b"inputTokenCount" | b"prompt_n" => Self::Spare(Spare::Input),
            b"inputTextTokenCount" | b"prompt_token_count" => Self::Spare(Spare::Input),
            b"cacheReadInputTokenCount" | b"cache_n" => Self::Spare(Spare::CacheReads),
            b"cacheWriteInputTokenCount" => Self::Spare(Spare::CacheWrites),
            b"outputTokenCount" | b"predicted_n" => Self::Spare(Spare::Output),
            b"totalOutputTextTokenCount" | b"generation_token_count" => Self::Spare(Spare::Output),

            b"message" => Self::Message,
            b"response" => Self::Response,
            b"delta" | b"messageStop" => Self::Delta,
            b"x_groq" => Self::Groq,
            b"choices" | b"candidates" => Self::Choices,
            b"output" => Self::Output,
            b"item" | b"content_block" | b"toolUse" => Self::Item,
            b"action" => Self::Action,
            b"tools" => Self::Tools,
            b"executed_tools" => Self::ExecutedTools,
            b"name" => Self::Called,
            b"executableCode" => Self::Code,
            b"groundingMetadata" => Self::Grounding,
            b"webSearchQueries" | b"imageSearchQueries" => Self::Queries,
            b"groundingChunks" => Self::Sources,
            b"web" | b"web_search" => Self::Web,
            b"maps" => Self::Maps,
            b"promptFeedback" => Self::Feedback,
            b"blockReason" => Self::Blocked,
            b"trace" => Self::Trace,
            b"performanceConfig" => Self::Performance,

            b"type" => Self::Type,
            b"finish_reason" | b"finishReason" | b"done_reason" => Self::Finish,
            b"stop_reason" | b"stopReason" | b"completionReason" => Self::Finish,
            b"error" => Self::Error,
            b"model" | b"modelVersion" | b"invokedModelId" => Self::Model,
            b"service_tier" | b"serviceTier" | b"trafficType" => Self::Tier,
            b"speed" | b"latency" => Self::Speed,
            b"inference_geo" => Self::Region,
            b"search_context_size" => Self::SearchSize,
            _ => Self::Other,
        }
    }
}
