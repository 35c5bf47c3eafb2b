"""--include and --exclude."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ffn_surgery.errors import SurgeryError
from ffn_surgery.modeling_swiglu import FROM_THE_TOP
from ffn_surgery.surgery.site import Site, Skipped

LEFT_OUT = "left out by --include or --exclude"


def chosen(
    sites: Sequence[Site], include: Sequence[str], exclude: Sequence[str], base_prefix: str
) -> tuple[list[Site], list[Skipped]]:
    """A pattern matches whole parts of a path, so `layer.1` does not match `layer.10`."""

    def matching(patterns: Sequence[str]) -> set[Site]:
        found: set[Site] = set()
        for pattern in patterns:
            glob = f"*.{pattern.strip('./')}.*"
            matches = {
                s
                for s in sites
                if fnmatchcase(f".{base_prefix}.{s.first.lstrip(FROM_THE_TOP)}.", glob)
            }
            if sites and not matches:
                raise SurgeryError(
                    f"The pattern `{pattern}` matches no MLP.",
                    f"Use parts of the paths that `inspect` prints, such as {sites[0].layer}.",
                )
            found |= matches
        return found

    kept = (matching(include) if include else set(sites)) - matching(exclude)
    left_out = [Skipped(path=site.first, reason=LEFT_OUT) for site in sites if site not in kept]
    return [site for site in sites if site in kept], left_out
