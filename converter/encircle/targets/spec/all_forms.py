"""Every form that a target file may name."""

from encircle.targets.spec import forms, gpu_forms, npu_forms

FORMS = forms.FORMS | gpu_forms.FORMS | npu_forms.FORMS
