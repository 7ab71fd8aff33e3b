"""The API key reaches the server that was named, and nothing else."""

import base64
from urllib.parse import quote

import pytest

from support.fake_server import DONE, as_json, completion, event, fake_server, stream, token
from support.serving_support import invoke, refusal

KEY = 'sk-made/up+key"0123456789'
BRIEFLY = ("--input-len=8", "--output-len=3", "--warmup=0", "--iters=2")
ECHOES = {
    "401": as_json({"error": f"wrong key {KEY[:8]}***{KEY[-4:]}"}, 401),
    "500": as_json({"error": {"message": f"{'x' * 290}{KEY}"}}, 500),  # where a long message is cut
    "most of it": as_json({"error": f"no such key: {KEY[:-3]}..."}, 400),
    "its middle": stream(event(error={"message": f"...{KEY[3:-1].upper()}"})),
    "no JSON": (502, "text/plain", [f"GET /?key={quote(KEY, safe='')}".encode()]),
    "other JSON": as_json({"headers": {"Authorization": KEY}}, 400),
    "event": stream(token(), event(error={"message": KEY}), DONE),
    "malformed": stream(f"data: {KEY}\n\n".encode()),
}


@pytest.mark.parametrize("echo", ECHOES)
@pytest.mark.parametrize("place", ["environment", "password", "query"])
def test_an_echoed_key_is_in_no_output(echo, place, tmp_path):
    with fake_server() as server:
        server.routes["/version"] = as_json({"version": KEY, "dtype": KEY})
        server.answer = lambda request: ECHOES[echo] if len(server.requests) != 2 else completion("vllm", request)
        url, sent = {
            "environment": (server.url, ("/v1/completions", f"Bearer {KEY}")),
            "password": (
                server.url.replace("//", f"//me:{quote(KEY, safe='')}@"),
                ("/v1/completions", f"Basic {base64.b64encode(f'me:{KEY}'.encode()).decode()}"),
            ),
            "query": (
                f"{server.url}/v1?key={quote(KEY, safe='')}",
                (f"/v1/completions?key={quote(KEY, safe='')}", None),
            ),
        }[place]
        variables = {"OPENAI_API_KEY": f"{KEY}\n"} if place == "environment" else {}
        partly = invoke("latency", "--base-url", url, *BRIEFLY, "--save", tmp_path / "run.json", **variables)
        wholly = refusal("latency", "--base-url", url, *BRIEFLY, **variables)
    assert partly.exit_code == 1
    assert server.seen[-1] == sent
    everything = partly.output + wholly + (tmp_path / "run.json").read_text()
    assert "sk-made" not in everything
    assert "0123456789" not in everything


def test_the_key_comes_from_the_variable_that_is_named():
    with fake_server() as server:
        invoke("latency", "--base-url", server.url, *BRIEFLY, "--api-key-env=MINE", MINE="mine", OPENAI_API_KEY=KEY)
    assert {authorization for _, authorization in server.seen} == {"Bearer mine"}


def test_bad_input_that_holds_the_key_is_not_quoted():
    with fake_server() as server:
        lines = [
            refusal("latency", "--base-url", server.url, "--api-key-env", KEY),
            refusal("latency", "--base-url", server.url, OPENAI_API_KEY=f"{KEY}\nmore"),
            refusal("latency", "--base-url", f"http://me:sk-made@127.0.0.1:{server.server_port}x"),
        ]
    assert not server.seen
    assert not any("sk-made" in line for line in lines)


@pytest.mark.parametrize("redirected", ["listing", "completion"])
def test_a_redirect_is_not_followed(redirected):
    with fake_server() as server, fake_server() as elsewhere:
        server.extra_headers = {"Location": f"{elsewhere.url}/v1/completions"}
        server.answer = lambda _: as_json({}, 307)
        if redirected == "listing":
            server.routes["/v1/models"] = as_json({}, 307)
        assert "redirect" in refusal("latency", "--base-url", server.url, *BRIEFLY, OPENAI_API_KEY=KEY)
    assert not elsewhere.seen


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_never_goes_through_a_proxy(host):
    with fake_server() as server, fake_server() as proxy:
        variables = dict.fromkeys(["HTTP_PROXY", "http_proxy", "ALL_PROXY"], proxy.url)
        variables |= dict.fromkeys(["NO_PROXY", "no_proxy"])
        result = invoke("latency", "--base-url", f"http://{host}:{server.server_port}", *BRIEFLY, **variables)
    assert (result.exit_code, proxy.seen) == (0, [])
