"""One layout for every command's help, with the shared options under the same headings."""

from typing import Any

from typer.core import TyperCommand

from headwater.cli.options import RECORDING

_SHARED = {
    "Reading the input": ["as", *(name.replace("_", "-") for name in RECORDING)],
    "Output": ("out", "report", "json", "force"),
    "Running": ("seed", "scheduler", "help"),
}


def _is_argument(param: Any) -> bool:
    return param.param_type_name == "argument"


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(p.metavar) for p in self.params if _is_argument(p)]
        needed = [
            f"{p.opts[0]} {p.metavar}" for p in self.params if p.required and not _is_argument(p)
        ]
        return [*arguments, *needed, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        params: list[Any] = self.get_params(ctx)
        options = {max(p.opts, key=len)[2:]: p for p in params if not _is_argument(p)}
        shared = {
            title: [options.pop(name).get_help_record(ctx) for name in names if name in options]
            for title, names in _SHARED.items()
        }
        sections = {
            "Arguments": [(p.metavar, p.help) for p in params if _is_argument(p)],
            "Options": [p.get_help_record(ctx) for p in options.values()],
            **shared,
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=24)
