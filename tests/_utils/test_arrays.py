import subprocess
import sys

SCRIPT = """
import resource, bayes_cardio as bc
resource.setrlimit(resource.RLIMIT_AS, (4_500_000_000, 4_500_000_000))
def create_inputs(count):
    return {f"x{index}": (0, 1) for index in range(count)}
x = bc.design(create_inputs(2), 16)
fit = bc.fit(x, x.x0, "ols", 1, inputs=create_inputs(2))
for request in [
    lambda: bc.design(create_inputs(100), 10**7),
    lambda: bc.design(create_inputs(100), 10**7, "lhs"),
    lambda: bc.design(create_inputs(30_000), 8),
    lambda: bc.propagate(fit, samples=4 * 10**8),
    lambda: bc.run(len, bc.design(create_inputs(1), 8 * 10**6)),
    lambda: fit.functions(10**5)(bc.design(create_inputs(2), 8000)),
]:
    try:
        request()
    except bc.BayesCardioError as error:
        print(error)
"""


def test_memory_limit_rejects_oversized_requests():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    causes = ["16,777,216", "10,000,000", "30,000", "400,000,000", "8,000,000", "6.4 GB"]
    for cause, message in zip(causes, result.stdout.splitlines(), strict=True):
        assert cause in message
