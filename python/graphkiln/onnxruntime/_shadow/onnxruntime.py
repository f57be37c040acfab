"""What `import onnxruntime` finds in the child of a process that has called install()."""

from graphkiln.onnxruntime import _install

_install.install_in_child()
