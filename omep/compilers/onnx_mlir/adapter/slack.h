/* onnx-mlir's vector loops may read on to the next multiple of this many elements. */
enum { VECTOR_ELEMENTS = 128 };
