import pytest

from scheduler import BerthError, HostSpec, VmSpec
from scheduler.files.manifests import read_manifest
from scheduler.files.tables import read_table
from scheduler.models.validation import validate_all
from scheduler.settings import load_settings

CLEAN = "name,cpu,memory,label:rack,resource:gpu\nzürich-1,8,1.5GiB,r1,2\nköln,4,16GiB,,0\n"


def read(tmp_path, content, model=HostSpec):
    path = tmp_path / "file.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(path, model)
    return validate_all(model, table.rows, "rows"), table.warnings


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5"),
        "Our hosts, by name,,\n\n" + CLEAN.replace("\n", "\n,,,,\n"),
        CLEAN.replace(",", " , ").replace("\n", ",,\n"),
        'Resource:GPU,"Memory (GiB)",CPU,LABEL:Rack,Name\n2,1.5,8.0,r1,zürich-1\n,16,4,,köln',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    hosts, warnings = read(tmp_path, content)
    assert [(h.name, h.amounts(), h.labels) for h in hosts] == [
        ("zürich-1", {"cpu": 8, "memory_mib": 1536, "gpu": 2}, {"rack": "r1"}),
        ("köln", {"cpu": 4, "memory_mib": 16384}, {}),
    ]
    assert warnings == []


def test_a_vm_label_column_is_a_requirement_and_other_columns_are_named(tmp_path):
    [spec], warnings = read(tmp_path, "name,cpu,memory,label:rack,arrives,priorty\na,1,1GiB,r1|r2,5,1\n", VmSpec)
    assert spec.require == {"rack": ["r1", "r2"]}
    assert [warning.partition(": ")[2] for warning in warnings] == [
        "the column 'priorty' is ignored; did you mean 'priority'?"
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header row"),
        ("name,cpu\na,1\n", "no column 'memory'"),
        ("name,cpu,memory\na,1,1GiB\n\nb,0.5,1GiB\n", "row 4: cpu: must be a whole number"),
        ("name,cpu,memory\na,1,1024\n", "row 2: memory: '1024' has no unit"),
        ("name,cpu,memory\na,1,1GiB\na,2,1GiB\n", "row 3: name: 'a' is also in row 2"),
        ("name,cpu,memory\na,1,1,5GiB\n", "row 2: has more cells"),
        ("name,cpu,memory\na,1,1GiB\nTotal,1,1GiB\n", "row 3: .* row of totals"),
        ("name,cpu,memory\n,1,1GiB\n", "row 2: name: is required"),
        ("name;cpu;memory_gb\na;1;1.024\n", "row 2: memory_gb: '1.024' could be thousands"),
        ("name,cpu,memory,memory_mib\na,1,1GiB,1\n", "say the same"),
    ],
)
def test_a_bad_table_is_refused_with_its_row_and_field(tmp_path, content, message):
    with pytest.raises(BerthError, match=message):
        read(tmp_path, content)


def manifest(tmp_path, text, name="file.yaml"):
    (tmp_path / name).write_text(text)
    return read_manifest(tmp_path / name)


def test_yaml_keeps_text_that_only_looks_like_a_number_or_a_flag(tmp_path):
    content = manifest(tmp_path, "a: [010, 1.10, no, 12:30, 2027-01-02, 7, 1.5, true, null]")
    assert content == {"a": ["010", "1.10", "no", "12:30", "2027-01-02", 7, 1.5, True, None]}


def test_yaml_documents_add_up_and_merges_work(tmp_path):
    content = manifest(tmp_path, "hosts:\n- &a {name: a, cpu: 1}\n- {<<: *a, name: b}\n---\nhosts: [{name: c}]\n")
    assert content == {"hosts": [{"name": "a", "cpu": 1}, {"name": "b", "cpu": 1}, {"name": "c"}]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("f.yaml", "hosts: []\nhosts: []", "line 2: 'hosts' is given twice"),
        ("f.yaml", "hosts:\n\t- a", "not tabs"),
        ("f.yaml", "[" * 40 + "]" * 40, "nested"),
        ("f.yaml", "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)), "aliases"),
        ("f.yaml", "a: &a [*a]", "aliases"),
        ("f.yaml", "# nothing", "is empty"),
        ("f.json", '{"a": 1, "a": 2}', "given twice"),
        ("f.json", "[" * 100_000, "nested"),
        ("f.json", '{"a": }', "line 1"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_manifest_is_refused_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(BerthError, match=message):
        manifest(tmp_path, text, name)


def test_the_environment_overrides_the_settings_file(tmp_path, monkeypatch):
    (tmp_path / "berth.toml").write_text('BERTH_HOST_TIMEOUT = "2m"\npolicy = "spread"\ndata_dir = "state"\n')
    monkeypatch.setenv("BERTH_CONFIG", str(tmp_path / "berth.toml"))
    monkeypatch.setenv("BERTH_POLICY", "first-fit")
    monkeypatch.delenv("BERTH_DATA_DIR", raising=False)
    settings = load_settings()
    assert (settings.host_timeout, settings.policy, settings.data_dir) == (120, "first-fit", tmp_path / "state")
    monkeypatch.setenv("BERTH_SWEEP_INTERVAL", "often")
    with pytest.raises(BerthError, match="BERTH_SWEEP_INTERVAL"):
        load_settings()
