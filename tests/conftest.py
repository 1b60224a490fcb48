import benchmarks  # noqa: F401 - turns the peers' telemetry off before any test imports one
from support.skips import (  # noqa: F401 - pytest finds its hooks here
    pytest_make_collect_report,
    pytest_runtest_makereport,
    pytest_terminal_summary,
)
