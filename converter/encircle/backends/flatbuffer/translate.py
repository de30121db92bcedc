"""Copies a model from one schema to another. Tables, fields and enum members are matched by name, not by number."""

from dataclasses import dataclass

from encircle.backends.flatbuffer.schema import Schema, Table, builtin_name, is_default, operator_code, text, vector
from encircle.errors import UnsupportedError

# The bindings do not record which enum a field holds. A key is a field, or `Table.field` where the name is ambiguous.
_FIELDS_BY_ENUM = {
    "ActivationFunctionType": ["fusedActivationFunction"],
    "BuiltinOptions": ["builtinOptionsType"],
    "BuiltinOptions2": ["builtinOptions2Type"],
    "CombinerType": ["combiner"],
    "CompressionType": ["compressionType"],
    "CustomOptionsFormat": ["customOptionsFormat", "compositeAttributesFormat"],
    "DimensionType": ["DimensionMetadata.format"],
    "FullyConnectedOptionsWeightsFormat": ["weightsFormat"],
    "LSHProjectionType": ["LSHProjectionOptions.type"],
    "LSTMKernelType": ["kernelType"],
    "MirrorPadMode": ["MirrorPadOptions.mode"],
    "Padding": ["padding"],
    "QuantizationDetails": ["detailsType"],
    "ReduceWindowFunction": ["reduceFunction"],
    "RngAlgorithm": ["algorithm"],
    "RoPEMode": ["RoPEOptions.mode"],
    "SparseIndexVector": ["arraySegmentsType", "arrayIndicesType"],
    "StablehloComparisonDirection": ["comparisonDirection"],
    "StablehloComparisonType": ["compareType"],
    "StablehloPrecisionConfig": ["precisionConfig"],
    "TensorType": [
        *("Tensor.type", "VariantSubType.type", "quantizedBiasType", "keyDtype", "valueDtype"),
        *("inDataType", "outDataType", "outType", "outputType", "idxOutType"),
    ],
}
_ENUM_OF_FIELD = {field: enum for enum, fields in _FIELDS_BY_ENUM.items() for field in fields}


def translate(model: Table, source: Schema, target: Schema) -> Table:
    """Copy a `ModelT` to the target's schema with the same indices, and refuse what that schema cannot hold."""
    return _Translator(source, target).table(model)


@dataclass(frozen=True)
class _Translator:
    source: Schema
    target: Schema

    def table(self, table: Table) -> Table:
        kind = type(table).__name__.removesuffix("T")
        if kind == "OperatorCode":
            custom_name = getattr(table, "customCode", None)
            return operator_code(self.target, builtin_name(self.source, table), table.version, custom_name)
        try:
            return self.target.new(kind, **self._fields(kind, table))
        except UnsupportedError as error:
            if kind == "Tensor":
                raise UnsupportedError(f"tensor {text(table.name)!r}: {error}") from None
            raise

    def _fields(self, kind: str, table: Table) -> dict[str, object]:
        defaults = self.source.defaults(kind)
        fields = {}
        for field, value in vars(table).items():
            if value is None:
                continue
            if self.target.field_name(kind, field):
                fields[field] = self._value(kind, field, value)
            elif not is_default(value, defaults[field]):
                raise UnsupportedError(f"{self.target} has no field {kind}.{field}")
        return fields

    def _value(self, kind: str, field: str, value: object) -> object:
        enum = _ENUM_OF_FIELD.get(field) or _ENUM_OF_FIELD.get(f"{kind}.{field}")
        if enum and isinstance(value, int):
            return self._member(enum, value)
        if enum == "StablehloPrecisionConfig":  # This is the only vector of enums.
            return [self._member(enum, number) for number in vector(value)]
        if isinstance(value, list):
            return [self._value(kind, field, item) for item in value]
        return self.table(value) if hasattr(value, "Pack") else value

    def _member(self, enum: str, number: int) -> int:
        return self.target.number(enum, self.source.name(enum, number))
