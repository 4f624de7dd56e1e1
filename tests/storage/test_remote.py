"""Remote prefetch: against nginx and SeaweedFS, and against a server that misbehaves on purpose."""

import gc
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import cli, finish, load, refused, run, save, spawn
from servers import free_port, program, running, wait_until

import opcli
from opcli.storage import remote

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.floors]
_rng = np.random.default_rng(3)
W = _rng.standard_normal((399_999, 64), "f4") / 8  # 102 MB
BATCH = {"X": _rng.standard_normal((32, 64), "f4"), "Label": _rng.integers(0, 400_000, 32), "num_classes": 400_000}
PARTS = dict(zip("abc", np.split(W, [7, 180_000]), strict=True))
KEY, SECRET = "madeupkey", "madeupsecret"
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{ log_format sent $body_bytes_sent; access_log sent.log sent;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  server {{ listen 127.0.0.1:{port}; root {root}; location /whole/ {{ alias {root}/; max_ranges 0; }} }} }}"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for name, part in PARTS.items():
        save(folder / f"{name}.h5", {"W": part})
        save(
            folder / f"{name}.gz.h5",
            {"W": part},
            chunks=(min(len(part), 16), 64),
            compression="gzip",
            compression_opts=1,
        )
        np.save(folder / f"{name}.npy", part)
    np.savez(folder / "a.npz", W=PARTS["a"])
    return folder


@pytest.fixture
def nginx(store, here):
    def command(port):
        (here / "nginx.conf").write_text("user root root; " * (os.geteuid() == 0) + NGINX.format(port=port, root=store))
        return program("nginx"), "-p", here, "-c", "nginx.conf", "-e", "stderr"

    with running(command) as port:
        yield f"http://127.0.0.1:{port}"


def epmap(base, suffix=".h5"):
    return "--epmap", ",".join(f"{base}/{name}{suffix}" for name in PARTS)


def assert_as_local(results, grad):
    np.testing.assert_equal(results, opcli.run("hsigmoid", {**BATCH, "W": W}, grad_ones=grad, is_sparse=True))


@pytest.mark.parametrize("suffix", [".h5", ".gz.h5", ".npy"])
def test_local_shards(store, suffix):
    assert_as_local(
        opcli.run("hsigmoid", BATCH, grad_ones=True, epmap=[store / f"{name}{suffix}" for name in PARTS]), True
    )


@pytest.mark.parametrize(("suffix", "share"), [(".h5", 0.01), (".npy", 0.01), (".gz.h5", 0.02)])
@pytest.mark.parametrize("grad", [False, True])
def test_http_fetches_little(nginx, suffix, share, grad):
    args = "run", "hsigmoid", save("in.h5", BATCH), *epmap(nginx, suffix), *["--grad-ones"] * grad
    report = cli(*args, "--height-sections", "7,179993,219999", "--json").json
    assert_as_local(load(report["output"]), grad)
    sent = sum(map(int, Path("sent.log").read_text().split()))
    assert report["bytes"]["fetched"] == pytest.approx(sent, rel=0.05) and sent < share * W.nbytes


def test_http_refusals_name_the_shard(nginx):
    args = "hsigmoid", save("in.h5", BATCH)
    refused(*args, *epmap(nginx, ".gone"), saying=["a.gone", "missing"])
    refused(*args, *epmap(nginx + "/whole"), saying=["a.h5", "ignores requests for a range"])
    refused(*args, *epmap(nginx), "--height-sections", "7,5,219999", saying=["b.h5", "179993 rows"])
    refused(*args, *epmap(nginx), "--height-sections", "7", saying="3 shards")
    refused(*args, *epmap(nginx), "--table-names", "W,V,W", saying=["b.h5", "no dataset V"])
    refused(*args, "--epmap", f"{nginx}/a.npz", saying=["a.npz", "checksum"])
    refused(*args, "--epmap", f"{nginx}/a.h5", saying="7 rows of W")
    refused(*args, "--remote-prefetch", saying="--epmap")


def test_a_data_file_opens_no_url(nginx):
    refused("hsigmoid", save("in.h5", BATCH, {"epmap": epmap(nginx)[1], "remote_prefetch": True}), saying="--epmap")
    assert Path("sent.log").read_text() == ""


def test_credentials_reach_no_output_and_no_message(nginx):
    base, query = nginx.replace("//", f"//{KEY}:{SECRET}@"), f"?token={SECRET},{SECRET}"
    args = "run", "hsigmoid", save("in.h5", BATCH), "-o", "out.h5"
    said = [cli(*args, *epmap(base, ".h5" + query), *flags) for flags in ([], ["--json"])]
    said.append(cli(*args, *epmap(base, ".gone" + query), status=2))
    assert "madeup" not in str(said) and b"madeup" not in Path("out.h5").read_bytes()
    with h5py.File("out.h5") as file:
        assert file.attrs["epmap"] == epmap(nginx)[1]


@pytest.mark.parametrize(
    "url", ["http://u:madeup@h/p?madeup", "s3://madeup:ma/deup@h/p", "http://u:made?up@h/p", "http://h/p?a@madeup"]
)
def test_redaction(url):
    assert "made" not in remote.redacted(url)


@pytest.fixture
def unreliable(store, monkeypatch):
    """Its `mood(number, start)` says what to do with each request."""
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(remote, "TIME_OUT", 1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            server.asked.append((self.path, start))
            path, mood = (
                store / self.path.rpartition("/")[2].partition("?")[0],
                server.mood(server.asked.count((self.path, start)), start),
            )
            if mood in ("later", "moved"):
                self.send_response(429 if mood == "later" else 302)
                self.send_header(
                    *("Retry-After", "1") if mood == "later" else ("Location", self.path + "?sig=a%2Fb%7E")
                )
                self.send_header("Content-Length", "0")
                return self.end_headers()
            if mood in ("busy", "hang up", "slow"):
                return self.send_error(503) if mood == "busy" else time.sleep(1.5 * (mood == "slow"))
            body = np.fromfile(path, "u1", last + 1 - start, offset=start).tobytes()
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start + (mood == 'elsewhere')}-{last}/{path.stat().st_size}")
            if mood != "anonymous":
                self.send_header("ETag", str(mood == "changed"))
            self.end_headers()
            for _ in range(4 * (mood == "steady")):
                self.wfile.write(body[:2]), time.sleep(0.4)
                body = body[2:]
            self.wfile.write(body[: -1 if mood == "short" else None])

        def log_message(self, *args):
            pass

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("mood", ["busy", "hang up", "short"])
def test_transient_errors_are_retried(unreliable, mood):
    unreliable.mood = lambda number, start: mood if number == 1 else ""
    assert_as_local(run("hsigmoid", save("in.h5", BATCH), *epmap(unreliable.url)), False)


@pytest.mark.parametrize("suffix", [".h5", ".gz.h5"])
@pytest.mark.parametrize(
    ("mood", "saying"),
    [("busy", "503"), ("short", "short, in each of 4 tries"), ("elsewhere", "another range"), ("changed", "changed")],
)
def test_lasting_faults_are_refused(unreliable, mood, saying, suffix):
    unreliable.mood = lambda number, start: mood if start > 20_000_000 else ""
    refused("hsigmoid", save("in.h5", BATCH), *epmap(unreliable.url, suffix), saying=[f"b{suffix}", saying])


@pytest.mark.parametrize("suffix", [".h5", ".gz.h5"])
def test_h5py_garbage_on_another_thread_stalls_no_read(unreliable, suffix, monkeypatch):
    monkeypatch.setattr(remote, "TRIES", 1)
    monkeypatch.setattr(remote, "TIME_OUT", 5)
    spaces = [h5py.h5s.create_simple((1,)) for _ in range(2000)]

    def litter(number, start):
        cycle = [spaces.pop()]
        cycle.append(cycle)
        del cycle
        _ = [[] for _ in range(5000)]  # enough objects to set the collector off
        return ""

    unreliable.mood = litter
    assert_as_local(run("hsigmoid", save("in.h5", BATCH), *epmap(unreliable.url, suffix)), False)
    assert gc.isenabled()


def test_a_server_may_ask_for_a_pause_and_a_steady_link_never_times_out(unreliable, monkeypatch):
    monkeypatch.setattr(remote, "TRIES", 1)
    unreliable.mood = lambda number, start: {1: "later", 2: "steady"}.get(len(unreliable.asked), "")
    assert_as_local(run("hsigmoid", save("in.h5", BATCH), *epmap(unreliable.url, ".npy")), False)


def test_a_signed_redirect_is_followed_as_it_is_spelt(unreliable):
    unreliable.mood = lambda number, start: "moved" if len(unreliable.asked) == 1 else ""
    run("hsigmoid", save("in.h5", BATCH), *epmap(unreliable.url, ".npy"))
    assert unreliable.asked[1][0] == "/a.npy?sig=a%2Fb%7E"


def test_a_proxy_is_used(unreliable, monkeypatch):
    unreliable.mood, behind = lambda number, start: "", f"http://127.0.0.1:{free_port()}"
    for name, value in {"http_proxy": unreliable.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value), monkeypatch.setenv(name.upper(), value)
    assert_as_local(run("hsigmoid", save("in.h5", BATCH), *epmap(behind, ".npy")), False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    refused("hsigmoid", "in.h5", *epmap(behind, ".npy"), saying="a.npy")


@pytest.mark.parametrize(("mood", "second"), [("", "up to date"), ("anonymous", "done")])
def test_an_unknown_version_is_never_up_to_date(unreliable, mood, second):
    unreliable.mood = lambda number, start: mood
    args = "run", "hsigmoid", save("in.h5", BATCH), *epmap(unreliable.url, ".npy"), "--resume", "--json"
    assert [cli(*args).json["status"] for _ in range(2)] == ["done", second]


def test_an_empty_file_is_called_empty(nginx, store):
    (store / "empty.npy").touch()
    refused("hsigmoid", save("in.h5", BATCH), "--epmap", f"{nginx}/empty.npy", saying="it is empty")


def test_a_silent_server_times_out(unreliable, monkeypatch):
    monkeypatch.setattr(remote, "TRIES", 2)
    unreliable.mood = lambda number, start: "slow"
    refused("hsigmoid", save("in.h5", BATCH), *epmap(unreliable.url), saying=["a.h5", "timed out"])
    assert len(unreliable.asked) == 2


def test_s3(store, here):
    import s3fs

    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    Path("s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(port):
        ports = [
            f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        s3 = (
            "-s3",
            f"-s3.port={port}",
            f"-s3.port.grpc={free_port()}",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-master.telemetry=false",
        )
        return (
            program("weed"),
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.volumeSizeLimitMB=64",
            *ports,
            *s3,
        )

    with running(command) as port:
        endpoint = f"http://127.0.0.1:{port}"
        system = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, client_kwargs={"region_name": "us-east-1"}
        )
        wait_until(lambda: system.mkdir("tables"))
        for name in PARTS:
            wait_until(lambda name=name: system.put_file(store / f"{name}.h5", f"tables/{name}.h5"))
        env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": endpoint}
        env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "AWS_CONFIG_FILE": os.devnull}
        args = "run", "hsigmoid", save("in.h5", BATCH), "--grad-ones", "--json"
        report = finish(spawn(*args, *epmap("s3://tables"), env=env)).json
        assert_as_local(load(report["output"]), True)
        assert report["bytes"]["fetched"] < W.nbytes / 100
        assert (
            "a.gone cannot be read: it is missing"
            in finish(spawn(*args, *epmap("s3://tables", ".gone"), env=env), 2).err
        )
        denied = finish(spawn(*args, *epmap(f"s3://{KEY}:madeupwrong@tables"), env=env), 2).err
        assert "s3://tables/a.h5" in denied and "denied" in denied and "madeup" not in denied
