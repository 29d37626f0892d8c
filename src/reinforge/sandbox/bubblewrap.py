"""The command line that confines a program: new namespaces, and a file system with only Python."""

import functools
import os
import re
import shutil
import site
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

from reinforge.sandbox.records import Limits, SandboxError

_INSTALL = (
    "Install it with `sudo apt install bubblewrap`, `sudo dnf install bubblewrap` or "
    "`conda install -c conda-forge bubblewrap`"
)
# Not all of /usr: containers keep their application in /usr/src or /usr/local/share.
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_NOBODY = "65534"
HOME = "/tmp/home"  # not /tmp itself, where Python's own folders may have to be mounted


def interpreter() -> Path:
    """The real interpreter behind any virtual environment."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def packages() -> list[str]:
    return [str(Path(folder).resolve()) for folder in site.getsitepackages()]


def command(limits: Limits) -> list[str]:
    """What goes before the program's own command."""
    bwrap, size = _bwrap(shutil.which("bwrap")), str(limits.files_mb << 20)
    return [
        *(_as_nobody(bwrap) if _is_real_root() else []),
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"),
        *("--size", size, "--tmpfs", "/tmp", "--dir", HOME, "--chdir", HOME),
        *("--proc", "/proc", "--dev", "/dev", "--size", size, "--tmpfs", "/dev/shm"),
        *_mounts(_visible()),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--"),  # these two have no size limit
    ]


@functools.cache
def _bwrap(path: str | None) -> str:
    if sys.platform != "linux":
        raise SandboxError("the sandbox needs Linux. Run in a Linux container or virtual machine")
    if path is None:
        raise SandboxError(f"bubblewrap is not installed. {_INSTALL}")
    said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout.strip()
    if _version(said) < (0, 8):
        raise SandboxError(f"it needs bubblewrap 0.8 or newer, and {path} is {said!r}. {_INSTALL}")
    if _version(os.uname().release) < (5, 14):
        raise SandboxError("it needs Linux 5.14 or newer, to count a sandbox's processes apart")
    return str(Path(path).resolve())


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


@functools.cache
def _visible() -> list[Path]:
    libraries = (f"{sys.base_prefix}/lib", sysconfig.get_path("stdlib"), str(interpreter()))
    python = [Path(path).resolve() for path in (*libraries, *packages())]
    paths = {path for path in (*map(Path, _SYSTEM), *python) if path.exists()}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _mounts(paths: list[Path]) -> list[str]:
    words = []
    for path in paths:
        words += ["--dir", str(path.parent)]  # those that a mount makes are for its owner only
        if path.is_symlink() and path.resolve() in paths:
            words += ["--symlink", str(path.resolve()), str(path)]
        else:
            words += ["--ro-bind", str(path), str(path)]
    return words


def _is_real_root() -> bool:
    """Root in a rootless container is an ordinary user to the kernel."""
    if os.getuid() != 0:
        return False
    return Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def _as_nobody(bwrap: str) -> list[str]:
    """The kernel does not limit root's processes, even in a user namespace, so root steps down.

    Where Python lies in a folder that only root may enter, an outer mount namespace first brings
    it into reach.
    """
    if (setpriv := shutil.which("setpriv")) is None:
        raise SandboxError("root needs setpriv. Install it with `apt install util-linux`")
    setpriv = str(Path(setpriv).resolve())
    step_down = [setpriv, "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", "--"]
    paths = _visible()
    paths = paths + [p for p in map(Path, (bwrap, setpriv)) if set(paths).isdisjoint(p.parents)]
    if all(folder.stat().st_mode & stat.S_IXOTH for path in paths for folder in path.parents):
        return step_down
    return [
        *(bwrap, "--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
        *("--bind", "/proc", "/proc", "--dev", "/dev", "--dir", "/tmp", *_mounts(paths), "--"),
        *step_down,
    ]
