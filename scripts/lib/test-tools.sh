# shellcheck shell=bash
# Everything that the tests run besides nginx. Needs packages.sh, and the repository as working directory.

require_test_tools() {
    require_servers redis-server redis-sentinel postgresql prometheus fail2ban nutcracker
    require_packages curl openssl shellcheck python3-venv libfaketime
    require_command chromium chromium
    require_command chromedriver chromium-driver
    require_command firefox-esr firefox-esr
    require_command ip iproute2
    require_command mount mount
    require_command unshare util-linux
    require_command node nodejs
    require_command npm npm
    require_python target/python tests/clients/requirements.txt
    # Apart, since it needs other versions of the SDKs.
    require_python target/python-litellm tests/clients/litellm.txt
    require_node_packages
}

require_python() {
    local environment=$1 wanted=$2 installed=$1/requirements.txt
    cmp -s "$wanted" "$installed" && return
    python3 -m venv --clear "$environment"
    "$environment/bin/pip" install --quiet --requirement "$wanted"
    cp "$wanted" "$installed"
}

require_node_packages() {
    local wanted=tests/node/package-lock.json installed=tests/node/node_modules/installed-lock.json
    cmp -s "$wanted" "$installed" && return
    npm ci --prefix tests/node --ignore-scripts --no-audit --no-fund --loglevel=error
    cp "$wanted" "$installed"
}
