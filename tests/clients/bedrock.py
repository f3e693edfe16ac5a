"""Makes each kind of call to Bedrock with the client that boto3 uses, and prints the answers. Usage: bedrock.py URL"""

import json
import sys

from botocore.exceptions import EventStreamError
from botocore.session import Session


def main(url: str) -> None:
    client = Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=url, aws_access_key_id="key", aws_secret_access_key="secret"
    )
    call = {"modelId": "small", "body": json.dumps({"prompt": "Hi", "max_gen_len": 50})}
    print(json.load(client.invoke_model(**call)["body"])["generation"])
    events = client.invoke_model_with_response_stream(**call)["body"]
    print("".join(json.loads(event["chunk"]["bytes"])["generation"] for event in events))
    for model in ("small", "large"):
        stream = client.converse_stream(modelId=model, messages=[{"role": "user", "content": [{"text": "Hi"}]}])
        try:
            events = [event["contentBlockDelta"] for event in stream["stream"] if "contentBlockDelta" in event]
            print("".join(event["delta"]["text"] for event in events))
        except EventStreamError as error:
            print(error.response["Error"]["Code"])


if __name__ == "__main__":
    main(*sys.argv[1:])
