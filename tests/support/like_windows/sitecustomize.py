"""With this folder on PYTHONPATH, Python lacks the modules and functions that Windows lacks."""

import functools
import importlib
import os
import select
import signal
import socket
import sys
import sysconfig
import time

# These have another implementation on Windows. Here they need what is about to be taken away.
for name in ("asyncio", "ctypes", "getpass", "multiprocessing", "psutil", "subprocess", "uuid"):
    importlib.import_module(name)
if os.environ.get("DATABASE_URL", "").startswith("postgres"):
    importlib.import_module("psycopg")
sysconfig.get_config_vars()
socket.socketpair = functools.partial(socket.socketpair, socket.AF_UNIX)

WINDOWS_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}
# Only os.getuid is left, because pytest needs it unless the platform is "win32".
MISSING = {
    os: "fork forkpty register_at_fork setsid getsid setpgid getpgid getpgrp killpg wait wait3 "
    "wait4 waitid WNOHANG geteuid getgid getegid uname nice getloadavg sysconf pipe2 mkfifo chown "
    "fchdir sched_getaffinity O_NONBLOCK O_CLOEXEC",
    signal: "alarm pause setitimer getitimer ITIMER_REAL pthread_kill pthread_sigmask siginterrupt "
    "SIG_BLOCK SIG_SETMASK " + " ".join(signal.Signals.__members__.keys() - WINDOWS_SIGNALS),
    select: "poll epoll POLLIN POLLOUT",
    socket: "AF_UNIX MSG_DONTWAIT SCM_RIGHTS send_fds recv_fds",
    time: "tzset clock_gettime CLOCK_MONOTONIC",
}
for module, names in MISSING.items():
    for name in names.split():
        vars(module).pop(name, None)
for name in ("fcntl", "grp", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"):
    sys.modules[name] = None
sys.platform = "like-windows"  # With "win32", libraries would look for Windows' own modules.
