"""Prints what LiteLLM charges for a spread of usages, with each entry of its list that has a price for tokens."""

import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path

# Or it would fetch today's list.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

import litellm
from litellm._internal_context import pinned_billing_time
from litellm.cost.shared.token_cost import generic_cost_per_token
from litellm.cost.shared.tool_call_cost_tracking import StandardBuiltInToolCostTracking
from litellm.types.utils import Usage

LIST = Path(litellm.__file__).with_name("model_prices_and_context_window_backup.json")
PEAK, OFF_PEAK = datetime(2027, 1, 4, 8, tzinfo=UTC), datetime(2027, 3, 6, 15, tzinfo=UTC)


def case(
    needs: str = "",
    prompt: int = 9000,
    read: dict | None = None,
    write: dict | None = None,
    date: datetime = PEAK,
    region: str | None = None,
    **usage: object,
) -> dict:
    """It is tried on the entries that have `needs` in the name of a member."""
    usage |= {"prompt_tokens": prompt, "completion_tokens": 700, "total_tokens": prompt + 700}
    if read:
        usage["prompt_tokens_details"] = read
    if write:
        usage["completion_tokens_details"] = write
    return {"needs": needs, "usage": usage, "date": int(date.timestamp()), "region": region}


def written(**lifetimes: int) -> dict:
    return {"cached_tokens": 2000, "cache_creation_tokens": 5000, "cache_creation_token_details": lifetimes or None}


CASES = {
    "plain": case(),
    "cached": case(read={"cached_tokens": 6000}),
    "long": case(prompt=600_000, read={"cached_tokens": 100_000}),
    "reasoning": case(write={"reasoning_tokens": 500}),
    "written": case("cache_creation", read=written()),
    "written for an hour": case("above_1hr", read=written(ephemeral_1h_input_tokens=3000)),
    "written for 12 hours": case("above_12hr", read=written(ephemeral_12h_input_tokens=3000)),
    "long and written": case("above_1hr", prompt=300_000, read=written(ephemeral_1h_input_tokens=3000)),
    "explicit cache": case("explicit_cache", read={"cached_tokens": 6000, "cache_type": "ephemeral"}),
    "at a threshold": case("above_200k", prompt=200_000),
    "in a step": case("tiered_pricing", prompt=150_000, read=written(), write={"reasoning_tokens": 500}),
    "audio": case("audio_token", read={"audio_tokens": 4000}, write={"audio_tokens": 300}),
    "cached audio": case(
        "audio_token",
        read={"audio_tokens": 4000, "cached_tokens": 3000, "cached_tokens_details": {"audio_tokens": 1000}},
    ),
    "images": case("image_token", read={"image_tokens": 4000}, write={"image_tokens": 300}),
    "video": case("video_token", read={"video_tokens": 4000}, write={"video_tokens": 300}),
    "priority": case(
        "_priority", read={"cached_tokens": 6000}, write={"reasoning_tokens": 500}, service_tier="priority"
    ),
    "long with priority": case("_priority", prompt=300_000, service_tier="priority"),
    "flex": case("_flex", read={"cached_tokens": 6000}, service_tier="flex"),
    "ultrafast": case("_ultrafast", read=written(), service_tier="ultrafast"),
    "fast in the US": case("provider_specific_entry", read=written(), speed="fast", inference_geo="us"),
    "in the EU": case("regional_processing", region="eu"),
    "in a location": case("regional_endpoint", region="us-east5"),
    "off peak": case("off_peak_pricing", read={"cached_tokens": 6000}, date=OFF_PEAK),
    "searches": case("search_context", read={"web_search_requests": 1}, server_tool_use={"web_search_requests": 1}),
}


def cost(model: str, entry: dict, call: dict) -> float:
    provider = entry["litellm_provider"]
    provider = "vertex_ai" if provider.startswith("vertex_ai") else provider.removesuffix("_converse")
    usage = Usage(**call["usage"])
    # For these it would ask a server on this machine about the model.
    if provider in ("lemonade", "ollama"):
        return sum(generic_cost_per_token(model, usage, provider, model_info=entry))
    with pinned_billing_time(datetime.fromtimestamp(call["date"], UTC)):
        tokens = litellm.cost_per_token(
            model=model,
            custom_llm_provider=provider,
            usage_object=usage,
            service_tier=call["usage"].get("service_tier"),
            data_residency=call["region"],
            vertex_location=call["region"],
        )
    if "server_tool_use" not in call["usage"]:
        return sum(tokens)
    return sum(tokens) + StandardBuiltInToolCostTracking.get_cost_for_built_in_tools(model, None, usage, provider)


def stay_offline(event: str, _: tuple) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        sys.exit("LiteLLM has tried to use the network")


def main() -> None:
    sys.addaudithook(stay_offline)
    # LiteLLM prints advice.
    output, sys.stdout = sys.stdout, sys.stderr
    entries = json.loads(LIST.read_text())
    costs, known = {}, {}
    for name, entry in entries.items():
        model = entry.get("alias_of", name)
        entry = entries[model]
        has_price = "tiered_pricing" in entry or {"input_cost_per_token", "output_cost_per_token"} <= entry.keys()
        if not has_price or entry.get("mode") not in ("chat", "completion", "responses", "embedding"):
            continue
        # Many entries differ only in their names, and LiteLLM is slow.
        words = ("cost", "pricing", "multiplier", "provider", "billing")
        prices = json.dumps(
            {key: it for key, it in entry.items() if any(word in key for word in words)}, sort_keys=True
        )
        if prices not in known:
            known[prices] = {
                title: cost(model, entry, call) for title, call in CASES.items() if call["needs"] in prices
            }
        costs[name] = known[prices]
    json.dump({"list": str(LIST), "today": int(datetime.now(UTC).timestamp()), "cases": CASES, "costs": costs}, output)


if __name__ == "__main__":
    main()
