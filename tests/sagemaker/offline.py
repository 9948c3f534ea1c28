"""Runs a script with AWS stubbed and the network refused. Usage: python offline.py ACCOUNT SCRIPT ARG...

ACCOUNT is a folder that stands in for the AWS account. It receives s3/BUCKET/KEY for each upload,
OPERATION.json for each request that creates a job, and refused.log for whatever was not allowed.
This file runs in the SDK's environment, so it imports nothing from the project.
"""

import io
import runpy
import sys
from pathlib import Path

NETWORK_EVENTS = {
    *("socket.connect", "socket.sendto", "socket.sendmsg"),
    *("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"),
}
CALLER = {"Account": "123456789012", "Arn": "arn:aws:iam::123456789012:user/tests"}

account = Path(sys.argv[1])


def refuse(what):
    # Logged as well as raised: the SDKs swallow errors in places, such as their telemetry.
    with open(account / "refused.log", "a") as log:
        print(what, file=log)
    raise RuntimeError(f"refused: {what}")


def refuse_network(event, arguments):
    if event in NETWORK_EVENTS:
        refuse(f"{event} {arguments}")


def stored_object(arguments):
    return account / "s3" / arguments["Bucket"] / arguments["Key"]


def remember_arguments(params, context, **_):
    context["arguments"] = dict(params)


def answer(operation, arguments, body):
    match operation:
        case "CreateTrainingJob" | "CreateHyperParameterTuningJob":
            (account / f"{operation}.json").write_bytes(body)
            return {}
        case "DescribeHyperParameterTuningJob":
            return {"HyperParameterTuningJobName": arguments["HyperParameterTuningJobName"]}
        case "PutObject":
            stored_object(arguments).parent.mkdir(parents=True, exist_ok=True)
            stored_object(arguments).write_bytes(body.read())
            return {}
        case "HeadObject" | "GetObject":
            content = stored_object(arguments).read_bytes()
            return {"ContentLength": len(content), "Body": io.BytesIO(content)}
        case "ListBuckets":
            return {"Buckets": []}
        case "HeadBucket":
            return {}
        case "SimulatePrincipalPolicy":
            return {"EvaluationResults": []}  # nothing is denied
        case "GetCallerIdentity":
            return CALLER
    return refuse(f"{operation} has no stub")


def stub_every_client():
    """Answers where botocore's own Stubber does: after a request is validated and serialised."""
    from botocore.awsrequest import AWSResponse
    from botocore.handlers import BUILTIN_HANDLERS

    def respond(model, params, context, **_):
        return AWSResponse(None, 200, {}, None), answer(model.name, context["arguments"], params["body"])

    BUILTIN_HANDLERS.extend([("before-parameter-build", remember_arguments), ("before-call", respond)])


if __name__ == "__main__":
    sys.addaudithook(refuse_network)
    stub_every_client()
    sys.argv = sys.argv[2:]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        # Some SDK versions install a hook that wraps tracebacks in boxes, which tests cannot search.
        sys.excepthook = sys.__excepthook__
