# Source this to run LiteRT's GPU accelerator without a GPU, on Mesa's software Vulkan driver. Linux only.
# It installs the driver and the Vulkan loader from conda-forge into .venv once, and sets the variables that name them.
# Debian 12's own Mesa is too old.

set_up_gpu_driver() {
    local venv=$1 micromamba
    local driver=$venv/lavapipe
    if [ ! -e "$driver/loader/libvulkan.so.1" ]; then
        echo "Installing into $driver ..." >&2
        micromamba=$(command -v micromamba) || micromamba=$venv/micromamba/bin/micromamba
        [ -x "$micromamba" ] || get_micromamba "$venv" || return
        "$micromamba" create --quiet --yes --root-prefix "$venv/micromamba" --prefix "$driver" \
            --override-channels --channel conda-forge mesa-lavapipe libvulkan-loader >&2 || return
        # The loader gets a folder of its own, so that no other library of conda's comes before the system's.
        mkdir -p "$driver/loader"
        ln -sf ../lib/libvulkan.so.1 "$driver/loader/"
    fi
    VK_ICD_FILENAMES=$(echo "$driver"/share/vulkan/icd.d/lvp_icd*.json)
    export VK_ICD_FILENAMES LD_LIBRARY_PATH=$driver/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-/tmp} LP_NUM_THREADS=${LP_NUM_THREADS:-1}
}

# micromamba is a package of conda-forge too, and the conda project's library for Python can install it.
get_micromamba() {
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check --target "$1/rattler" py-rattler || return
    PYTHONPATH=$1/rattler "$1/bin/python" - "$1/micromamba" <<'END'
import asyncio, sys
from rattler import VirtualPackage, install, solve

async def main():
    records = await solve(["conda-forge"], ["micromamba"], virtual_packages=VirtualPackage.detect())
    await install(records, sys.argv[1], show_progress=False)

asyncio.run(main())
END
}

if [ "$(uname)" = Linux ]; then
    set_up_gpu_driver "$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv" ||
        echo "gpu-driver.sh: the software driver is not installed, so the GPU's tests cannot run" >&2
fi
