"""torch.compile, with Graphkiln as its back end."""

import tomllib
from importlib.metadata import EntryPoint

import pytest
from harness import ROOT

# A graph that is left to PyTorch would pass any comparison.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.targets("cpu", "gpu"),
    pytest.mark.filterwarnings("error:Graphkiln leaves"),
]


@pytest.fixture
def torch(target):
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    module.compiler.reset()
    module.backends.cudnn.allow_tf32 = False
    with module.no_grad():
        yield module


@pytest.fixture
def device(target):
    return "cuda" if target == "gpu" else "cpu"


@pytest.fixture
def compiled(torch):
    """Through the entry point that pip would install."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["graphkiln"]
    backend = EntryPoint("graphkiln", value, "torch_dynamo_backends").load()
    return lambda model, **options: torch.compile(model, backend=backend, **options)


@pytest.fixture
def builds(monkeypatch):
    """A list that grows with each compilation."""
    from graphkiln import _dynamo

    programs, original = [], _dynamo.compile

    def counted(*arguments, **options):
        programs.append(original(*arguments, **options))
        return programs[-1]

    monkeypatch.setattr(_dynamo, "compile", counted)
    return programs


def test_bert_at_several_sizes_compiles_once(torch, device, compiled, builds):
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(num_hidden_layers=2)).eval().to(device)
    fast = compiled(model, dynamic=True)
    for batch, length in [(2, 9), (3, 40), (5, 17)]:
        ids = torch.randint(999, (batch, length), device=device)
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long().to(device)
        torch.testing.assert_close(fast(ids, mask)[:2], model(ids, mask)[:2], rtol=1e-3, atol=1e-4)
    assert len(builds) == 1


def test_resnet(torch, device, compiled, builds):
    from torchvision.models import resnet50

    model, x = resnet50().eval().to(device), torch.randn(2, 3, 64, 64, device=device)
    torch.testing.assert_close(compiled(model)(x), model(x), rtol=1e-3, atol=1e-3)
    assert [len(program.inputs) for program in builds] == [1]


def test_a_changed_parameter_compiles_again(torch, device, compiled, builds):
    model, x = torch.nn.Linear(8, 8, device=device), torch.randn(8, 3, device=device).T
    fast = compiled(model)
    for change in (lambda: None, lambda: None, lambda: model.bias.add_(1)):
        change()
        torch.testing.assert_close(fast(x), model(x))
    assert len(builds) == 2


def test_what_it_cannot_take_runs_in_pytorch(torch, device, compiled):
    model, x = torch.nn.Linear(4, 4, device=device), torch.randn(4, 4, device=device)
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients are wanted"):
        compiled(model)(x).sum().backward()
    assert model.bias.grad.tolist() == [4] * 4
    with pytest.warns(UserWarning, match="linalg_matrix_exp"):
        torch.testing.assert_close(compiled(lambda x: x.matrix_exp())(x), x.matrix_exp())
    before = x.clone()
    with pytest.warns(UserWarning, match="writes to its inputs"):
        compiled(lambda x: x.add_(1) * 2)(x)
    torch.testing.assert_close(x, before + 1)
