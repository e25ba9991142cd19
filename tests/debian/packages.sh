# Unpacks Debian's packages into a folder, without changing the machine's own packages.
# The scripts beside this file source it.

# Usage: unpack FOLDER SUITE PACKAGE...
# FOLDER/root gets the packages and all that they depend on. The SUITE "own" is the machine's.
unpack() {
    local folder=$1 suite=$2 mirror own package merged
    shift 2
    read -r mirror own < <(
        apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' \
            'Created-By: Packages' 'Component: main' | grep -Ev -- '-(security|updates|backports)$'
    ) || { echo "This machine's apt sources name no mirror of Debian." >&2; return 1; }
    [ "$suite" != own ] || suite=$own

    local apt=$folder/apt
    rm -rf "$apt" "$folder/root"
    mkdir -p "$apt"/{lists/partial,archives/partial,empty} "$folder/root"
    touch "$apt/status"
    for merged in bin lib lib64 sbin; do
        mkdir -p "$folder/root/usr/$merged"
        ln -s "usr/$merged" "$folder/root/$merged"
    done
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
        >"$apt/sources.list"
    # The machine's settings apply, for the sake of its proxy, but its hooks must not run.
    cat >"$apt/apt.conf" <<CONF
#clear APT::Update;
#clear DPkg;
Dir::State "$apt";
Dir::State::status "$apt/status";
Dir::Cache "$apt";
Dir::Etc::sourcelist "$apt/sources.list";
Dir::Etc::sourceparts "$apt/empty";
Dir::Etc::preferencesparts "$apt/empty";
APT::Default-Release "";
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
CONF
    apt-get -c "$apt/apt.conf" -qq --error-on=any update
    for package in "$@"; do  # One at a time, since MySQL's and MariaDB's are marked as conflicting.
        apt-get -c "$apt/apt.conf" -qq --download-only install "$package"
    done
    for package in "$apt"/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$folder/root"
    done
    rm -r "$apt"
}

# Usage: run_from ROOT PROGRAM ARGUMENT...
# Runs an unpacked program with the loader and the libraries that were unpacked with it.
run_from() {
    local loader
    loader=$(loader_in "$1")
    "$loader" --library-path "$(dirname "$loader")" "$1$2" "${@:3}"
}

loader_in() {
    find "$1/usr/lib" -type f -name 'ld-linux*.so.*' -print -quit
}
