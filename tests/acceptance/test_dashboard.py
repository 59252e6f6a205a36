"""The dashboard over plain HTTP: who gets in, from where, and what its pages hold."""

import html
import re
from urllib.parse import urlencode

import httpx
import pytest

from scheduler.settings import Settings
from scheduler.store import keys
from scheduler.web.dashboard import FOR_OPERATORS
from scheduler.web.dashboard.paging import ROWS
from scheduler.web.links import sign_in_link
from tests.simulated_sites import site
from tests.support import host, vm, wait_until

ODD_NAMES = ["<img src=x onerror=alert(1)>", "\"'&amp; `x` ?a=b#c", "100%25 + ü☃", ".."]


@pytest.fixture
def visitor(stack):
    with httpx.Client(base_url=stack.web_url) as client:
        yield client


@pytest.fixture
def token(stack):
    return stack.berth.create_token()


@pytest.fixture
def operator(visitor, token):
    assert visitor.post("/signin", data={"token": token}).status_code == 303
    return visitor


def links(page):
    return [html.unescape(link) for link in re.findall(r'<a [^>]*href="(/[^"]*)"', page.text)]


def form_key(operator):
    return re.search(r'name="key" value="(\w+)"', operator.get("/").text)[1]


def test_every_route_needs_an_operator(stack, visitor):
    stack.berth.add_hosts([host("h")])
    for secret, status in ((None, 401), ("berth_wrong", 401), (stack.berth.create_token("shop"), 403)):
        for method, route, _ in FOR_OPERATORS:
            path = route.format(action="cordon", file="main.js") + "?name=h"
            headers = {"Authorization": f"Bearer {secret}"} if secret else {}
            answer = visitor.request(method, path, headers=headers, data={"name": "h"})
            assert (answer.status_code, 'action="/signin"' in answer.text) == (status, True), path
    assert not stack.berth.host("h").cordoned

    page = visitor.get("/signin")
    assert {visitor.get(path).status_code for path in re.findall(r'"(/static/[^"]+)"', page.text)} == {200}
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert not [path for path in visitor.get("/openapi.json").json()["paths"] if re.match("/(ui|sign|static|$)", path)]


def test_the_link_signs_in_and_keeps_one_token_until_that_is_revoked(stack, visitor, tmp_path):
    settings = Settings(data_dir=tmp_path, web_port=stack.environment["BERTH_WEB_PORT"])
    link = sign_in_link(stack.berth, settings)
    assert sign_in_link(stack.berth, settings) == link
    assert (tmp_path / "dashboard-token").stat().st_mode & 0o077 == 0
    page = visitor.get(link, follow_redirects=True)
    assert (page.status_code, str(page.url)) == (200, f"{stack.web_url}/")

    [only] = stack.berth.tokens()
    stack.berth.revoke_token(only.id)
    assert visitor.get("/").status_code == 401
    refused = visitor.get(link, follow_redirects=True)
    assert (refused.status_code, "berth_" in str(refused.url)) == (401, False)
    assert visitor.get(sign_in_link(stack.berth, settings), follow_redirects=True).status_code == 200


def test_a_tenant_cannot_sign_in_and_signing_in_leads_to_no_other_site(stack, visitor, token):
    refused = visitor.post("/signin", data={"token": stack.berth.create_token("shop")})
    assert (refused.status_code, len(visitor.cookies)) == (403, 0)
    for wanted, reached in (("/ui/vms?q=a", "/ui/vms?q=a"), ("//other.invalid/ui/", "/")):
        assert visitor.post("/signin", data={"token": token, "next": wanted}).headers["location"] == reached


def test_the_cookie_is_guarded_and_of_no_use_to_the_api(stack, visitor, token):
    secure = visitor.post("/signin", data={"token": token}, headers={"X-Forwarded-Proto": "https"})
    assert {"httponly", "samesite=lax", "secure"} <= set(secure.headers["set-cookie"].lower().split("; "))
    visitor.post("/signin", data={"token": token})
    [(name, cookie)] = visitor.cookies.items()
    assert token[-20:] not in cookie
    assert visitor.get("/v1/hosts").status_code == 401
    assert visitor.get("/v1/hosts", headers={"Authorization": f"Bearer {cookie}"}).status_code == 401

    token_id, expiry, signature = cookie.split(".")
    visitor.cookies.clear()
    for given, status in ((cookie, 200), (f"{token_id}.{int(expiry) + 1}.{signature}", 401), (token, 401)):
        assert visitor.get("/", headers={"Cookie": f"{name}={given}"}).status_code == status


def test_an_action_needs_the_key_of_berths_own_form_and_its_origin(stack, operator):
    stack.berth.add_hosts([host("h")])
    form = {"name": "h", "key": form_key(operator)}
    for data, headers in (
        ({"name": "h"}, {}),
        (form | {"key": "wrong"}, {}),
        (form, {"Origin": f"http://127.0.0.1:{stack.environment['BERTH_FLOWER_PORT']}"}),
        (form, {"Origin": "null"}),
        (form, {"Sec-Fetch-Site": "same-site"}),
    ):
        assert operator.post("/ui/host/cordon", data=data, headers=headers).status_code == 403
    assert operator.get("/ui/host/cordon", params=form).status_code == 200
    assert not stack.berth.host("h").cordoned

    assert operator.post("/ui/host/cordon", data=form, headers={"Origin": stack.web_url}).status_code == 303
    assert stack.berth.host("h").cordoned
    assert operator.post("/ui/host/fence", data=form).status_code == 400
    assert not stack.berth.host("h").fenced


def test_every_link_works_and_no_page_holds_markup_or_secrets(stack, operator):
    private = {"user_data": "#!/bin/sh\necho hunter2", "metadata": {"note": "hunter2"}}
    source = {"type": "hpcpack", "url": stack.web_url.replace("http", "https"), "certificate": "missing.pem"}
    size = {"cpu": 1, "memory": "1GiB", **private}
    stack.berth.apply(
        {
            "hosts": [site("cloud"), *(host(name, labels={name: name}) for name in ODD_NAMES)],
            "vms": [vm(name, tenant=name, require={name: name}, **private) for name in ODD_NAMES] + [vm("huge", 99)],
            "groups": [{"name": name, "tenant": name, "count": 1, "vm": size} for name in ODD_NAMES],
            "pools": [{"name": "jobs", "source": source, "max_vms": 1, "vm_types": {"worker": size}}],
        }
    )
    wait_until(lambda: all(group.running for group in stack.berth.groups()))
    unwanted = ["<img src=x", "hunter2", *(found.token for found in stack.berth.vms() if found.token)]

    seen, waiting, titles = set(), {"/"}, set()
    while waiting:
        seen.add(path := waiting.pop())
        page = operator.get(path)
        assert page.status_code == 200, path
        assert not [text for text in unwanted if text in page.text], path
        titles.add((path.partition("?")[0], html.unescape(re.search("<title>(.*) · Berth", page.text)[1])))
        waiting |= set(links(page)) - seen
    assert titles >= {(f"/ui/{kind}", name) for kind in ("host", "vm", "tenant", "group") for name in ODD_NAMES}
    assert titles >= {("/ui/pool", "jobs"), ("/ui/host", "cloud"), ("/ui/vm", "huge")}


@pytest.mark.parametrize("kind", ["host", "vm"])
def test_the_pages_of_a_search_hold_each_match_once(stack, operator, kind):
    names = [f"{word}-{n}" for word in ("wanted", "other") for n in range(2 * ROWS + 1)]
    stack.berth.apply({f"{kind}s": [host(name) for name in names]})
    found, path = [], f"/ui/{kind}s?{urlencode({'q': 'WANT'})}"
    while path:
        page = operator.get(path)
        found += [link.partition("name=")[2] for link in links(page) if link.startswith(f"/ui/{kind}?")]
        path = next((link for link in links(page) if "after=" in link), None)
    assert found == sorted(name for name in names if "wanted" in name)


def test_the_overview_warns_if_beat_runs_but_no_sweep_has(up):
    stack = up(BERTH_SWEEP_INTERVAL=60, BERTH_HOST_TIMEOUT="1h")
    wait_until(lambda: stack.berth.status().last_sweep_age_s is not None)
    with httpx.Client(base_url=stack.web_url) as operator:
        operator.post("/signin", data={"token": stack.berth.create_token()})
        assert "Nothing is watching the hosts" not in operator.get("/").text
        stack.raw.hdel(keys.META, "swept")
        assert "No sweep has run yet" in operator.get("/").text
