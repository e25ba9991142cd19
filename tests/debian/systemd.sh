#!/usr/bin/env bash
# Boots the example's unit, unchanged, under Debian's systemd in a virtual machine, and runs the
# checks of under_systemd.py there. The virtual machine has no network and none of this one's files.
# Usage: systemd.sh VENV
set -euo pipefail
. "$(dirname "$0")/packages.sh"

repository=$(realpath "$(dirname "$0")/../..")
pip=("$(realpath "$1")/bin/python" -m pip --quiet)
folder=$(mktemp -d -t queuety-systemd-XXXXXX)
trap 'rm -rf "$folder"' EXIT
tools=$folder/tools/root guest=$folder/guest/root site=$folder/guest/root/srv/example

architecture=$(dpkg --print-architecture)
case $architecture in
    arm64) package=qemu-system-arm console=ttyAMA0
        qemu=(/usr/bin/qemu-system-aarch64 -machine virt -cpu cortex-a72) ;;
    amd64) package=qemu-system-x86 console=ttyS0
        qemu=(/usr/bin/qemu-system-x86_64 -machine q35 -L "$tools/usr/share/seabios") ;;
    *) echo "This runs on arm64 and amd64, not $architecture." >&2; exit 2 ;;
esac
unpack "$folder/tools" own "$package" "linux-image-cloud-$architecture" cpio
unpack "$folder/guest" own base-files base-passwd coreutils dash dbus python3 systemd tzdata

# The project, at the paths that the unit names.
mkdir -p "$site/.venv/bin"
cp -r "$repository"/{manage.py,example_project,tests/debian/under_systemd.py} "$site"
ln -s /usr/bin/python3 "$site/.venv/bin/python"
printf 'home = /usr/bin\n' >"$site/.venv/pyvenv.cfg"
version=$(readlink "$guest/usr/bin/python3")
"${pip[@]}" wheel --no-deps --wheel-dir "$folder" "$repository"
"${pip[@]}" install --no-compile --no-warn-conflicts --only-binary=:all: \
    --python-version "${version#python}" --target "$site/.venv/lib/$version/site-packages" \
    "$folder"/*.whl --group "$repository/pyproject.toml:example"
# The unit makes these folders read-only, and compiling is slow in an emulator.
run_from "$guest" /usr/bin/python3 -I -m compileall -qq -s "$guest" -p / \
    --invalidation-mode unchecked-hash -f "$guest/usr/lib/$version" "$site"

# What the packages' own scripts would have set up.
cp "$guest/usr/share/base-passwd/passwd.master" "$guest/etc/passwd"
cp "$guest/usr/share/base-passwd/group.master" "$guest/etc/group"
touch "$guest/etc/machine-id"
rm -rf "$guest"/usr/share/{doc,locale,man}

cp "$repository/example_project/deploy/queuety.service" "$guest/etc/systemd/system"
echo "DATABASE_URL=sqlite:////var/lib/example/db.sqlite3" >"$guest/etc/example.env"
cat >"$guest/etc/systemd/system/checks.service" <<UNIT
[Unit]
Wants=dbus.socket
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
Type=oneshot
WorkingDirectory=/srv/example
EnvironmentFile=/etc/example.env
Environment=DJANGO_SETTINGS_MODULE=example_project.settings PYTHONUNBUFFERED=1
ExecStart=/srv/example/.venv/bin/python -c "import under_systemd; under_systemd.main()"
ExecStopPost=/usr/bin/journalctl --unit queuety --output cat
StandardOutput=file:/dev/console
UNIT
# A sandbox cannot change its root while that is the kernel's first file system.
cat >"$guest/init" <<'INIT'
#!/bin/sh
mkdir /new && mount --bind / /new && cd /new && mount --move . /
exec chroot . /lib/systemd/systemd --unit=checks.service
INIT
chmod +x "$guest/init"
chmod -R a+rX "$guest"
(cd "$guest" && find . | run_from "$tools" /usr/bin/cpio \
    --quiet --create --format newc --owner 0:0) >"$folder/initrd"

# The virtual clock counts instructions, so that no timeout depends on this machine's load.
QEMU_MODULE_DIR=$(dirname "$(loader_in "$tools")")/qemu run_from "$tools" "${qemu[@]}" \
    -icount shift=1,sleep=off -rtc clock=vm -m 2048 -L "$tools/usr/share/qemu" \
    -nic none -display none -monitor none -serial stdio -no-reboot \
    -kernel "$tools"/boot/vmlinuz-* -initrd "$folder/initrd" \
    -append "console=$console quiet panic=-1 systemd.show_status=false" </dev/null | tee "$folder/console"
grep -q "All checks have passed" "$folder/console"
