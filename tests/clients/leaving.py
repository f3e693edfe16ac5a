"""Hangs up on a call through each provider's own SDK, before its usage has come. Usage: leaving.py URL"""

import sys

import anthropic
import openai
from botocore.session import Session
from google import genai

MESSAGES = [{"role": "user", "content": "Hi"}]


def main(url: str) -> None:
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="key").chat.completions
    with completions.with_streaming_response.create(model="small", messages=MESSAGES):
        pass
    with completions.create(model="small", messages=MESSAGES, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].finish_reason)

    messages = anthropic.Anthropic(base_url=url, api_key="key").messages
    search = {"type": "web_search_20250305", "name": "web_search"}
    with messages.stream(model="small", messages=MESSAGES, max_tokens=99, tools=[search]) as stream:
        next(stream)

    with genai.Client(api_key="key", http_options={"base_url": url}) as client:
        config = {"cached_content": "cachedContents/a"}
        stream = client.models.generate_content_stream(model="small", contents="Hi", config=config)
        next(stream)
        stream.close()

    bedrock = Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=url, aws_access_key_id="key", aws_secret_access_key="secret"
    )
    stream = bedrock.converse_stream(modelId="small", messages=[{"role": "user", "content": [{"text": "Hi"}]}])
    next(event for event in stream["stream"] if "messageStop" in event)
    stream["stream"].close()


if __name__ == "__main__":
    main(*sys.argv[1:])
