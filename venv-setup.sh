#!/usr/bin/env bash
# Makes .venv with an editable install of encircle. Does nothing if that is already up to date.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

usage() {
    cat <<'END'
usage: ./venv-setup.sh [--with-tensorflow] [--with-onnx-tf] [--with-tests] [--with-lint] [--with-docs]
                       [--with-pictures] [--with-old-runtime] [--with-mediapipe] [--with-litert-js]

  --with-tensorflow  TensorFlow, for --route savedmodel and .savedmodel outputs
  --with-onnx-tf     a second environment, .venv/onnx-tf, for --route onnx-tf
  --with-pictures    Pillow, for images as --calibration and --data
  --with-mediapipe   a second environment, .venv/mediapipe, in which the tests classify
  --with-litert-js   LiteRT.js from npm, in .venv/litert-js, which the tests run in Chromium
  --with-tests       what the tests need
  --with-lint        the linters and the type checker
  --with-docs        MkDocs, which builds the manual into a site
  --with-old-runtime an environment .venv/tflite-2.14, in which the tests run that runtime

PYTHON picks the interpreter (3.11 or later), ONNX_TF_PYTHON the one for the other environments (3.9 to 3.11).
END
}

# onnx-tf 1.10 cannot be imported beside onnx 1.19 or later, and needs the Keras 2 of TensorFlow 2.15.
onnx_tf_pins=(
    "tensorflow-cpu==2.15.1; platform_machine == 'x86_64'" "tensorflow==2.15.1; platform_machine != 'x86_64'"
    onnx==1.18.0 onnx-tf==1.10.0 tensorflow-probability==0.23.0 tensorflow-addons==0.23.0 'setuptools<80'
)

# make_venv FOLDER VERSION_TEST ADVICE CANDIDATE...: uses the first interpreter whose version `v` passes the test.
make_venv() {
    local folder=$1 test=$2 advice=$3 python
    shift 3
    "$folder/bin/python" -c 'import pip' 2>/dev/null && return
    for python in "$@"; do
        if "$python" -c "import sys; v = sys.version_info[:2]; sys.exit(not ($test))" 2>/dev/null; then
            "$python" -m venv "$folder"
            return
        fi
    done
    echo "venv-setup.sh: $advice" >&2
    exit 1
}

# install FOLDER STATE PIP_ARGUMENT...: STATE is noted once pip has succeeded, so that the next call can skip it.
install() {
    local folder=$1 state=$2
    shift 2
    grep -qsxF "$state" "$folder/installed.txt" && return
    echo "Installing into $folder ..." >&2
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
    echo "$state" >>"$folder/installed.txt"
}

extras=
with_onnx_tf=false
with_old_runtime=false
with_mediapipe=false
with_litert_js=false
for flag in "$@"; do
    case $flag in
        --with-tensorflow | --with-pictures | --with-lint | --with-docs) extras+=,${flag#--with-} ;;
        --with-tests) extras+=,test ;;
        --with-onnx-tf) with_onnx_tf=true ;;
        --with-old-runtime) with_old_runtime=true ;;
        --with-mediapipe) with_mediapipe=true ;;
        --with-litert-js) with_litert_js=true ;;
        -h | --help) usage; exit ;;
        *) echo "venv-setup.sh: unknown flag $flag" >&2; usage >&2; exit 2 ;;
    esac
done

make_venv .venv 'v >= (3, 11)' 'encircle needs Python 3.11 or later; set PYTHON to one' \
    "${PYTHON:-python3}" python3.13 python3.12 python3.11
requirement=.${extras:+[${extras#,}]}
install .venv "$PWD $(cksum <pyproject.toml) $requirement" --editable "$requirement"
.venv/bin/python -m compileall -q converter  # pip leaves an editable install uncompiled

# older_venv NAME PIN...: an environment .venv/NAME, for packages that end at Python 3.11 and NumPy 1.
older_venv() {
    local name=$1
    shift
    make_venv ".venv/$name" '(3, 9) <= v <= (3, 11)' "$name needs Python 3.9 to 3.11; set ONNX_TF_PYTHON to one" \
        "${ONNX_TF_PYTHON:-python3}" python3.11 python3.10 python3.9
    install ".venv/$name" "$*" "$@"
}

if $with_onnx_tf; then older_venv onnx-tf "${onnx_tf_pins[@]}"; fi
if $with_old_runtime; then
    older_venv tflite-2.14 'numpy>=1.26.1,<2' "tflite-runtime==2.14.0; sys_platform == 'linux'"
fi
if $with_mediapipe; then # it needs a newer flatbuffers than Vela allows
    make_venv .venv/mediapipe 'v >= (3, 11)' 'MediaPipe needs a working .venv' .venv/bin/python
    install .venv/mediapipe 'mediapipe 1.5' --no-compile 'mediapipe>=1.5,<2'
fi
if $with_litert_js && [ ! -d .venv/litert-js/node_modules/@litertjs/core ]; then
    npm install --silent --no-package-lock --prefix .venv/litert-js '@litertjs/core@~2.5.3' ||
        echo "venv-setup.sh: npm did not install LiteRT.js, so the browser's tests cannot run" >&2
fi
