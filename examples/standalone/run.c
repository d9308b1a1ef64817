/* Runs a compiled model from C, on inputs of ones, and prints the start of each output.
 *
 *   cc run.c -I ORT/include -L ORT/lib -lonnxruntime -o run
 *   ./run /absolute/path/libomep.so compiled.onnx
 *
 * On Windows, the two paths are wide strings. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_VALUES = 64, MOST_AXES = 16, PRINTED = 8 };

static const OrtApi *ort;

static void fail(const char *message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(OrtStatus *status) {
  if (status) fail(ort->GetErrorMessage(status));
}

/* This is all that omep adds to a program. */
static void use_omep(OrtEnv *env, OrtSessionOptions *options, const char *library) {
  check(ort->RegisterExecutionProviderLibrary(env, "OnnxMlirProvider", library));
  const OrtEpDevice *const *devices;
  size_t count, i = 0;
  check(ort->GetEpDevices(env, &devices, &count));
  while (i < count && strcmp(ort->EpDevice_EpName(devices[i]), "OnnxMlirProvider")) i++;
  if (i == count) fail("the library has no device");
  const char *key = "trust_compiled_model", *value = "1";
  check(
      ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, &key, &value, 1));
}

/* A size that the model leaves open is 2. */
static OrtValue *ones_for(OrtSession *session, size_t input, OrtAllocator *allocator) {
  OrtTypeInfo *info;
  const OrtTensorTypeAndShapeInfo *tensor;
  check(ort->SessionGetInputTypeInfo(session, input, &info));
  check(ort->CastTypeInfoToTensorInfo(info, &tensor));
  if (!tensor) fail("this example takes only tensors");
  ONNXTensorElementDataType type;
  int64_t shape[MOST_AXES];
  size_t rank, count = 1;
  check(ort->GetTensorElementType(tensor, &type));
  check(ort->GetDimensionsCount(tensor, &rank));
  if (rank > MOST_AXES) fail("an input has too many axes");
  check(ort->GetDimensions(tensor, shape, rank));
  ort->ReleaseTypeInfo(info);
  for (size_t axis = 0; axis < rank; axis++) {
    if (shape[axis] < 0) shape[axis] = 2;
    count *= shape[axis];
  }

  OrtValue *value;
  void *data;
  check(ort->CreateTensorAsOrtValue(allocator, shape, rank, type, &value));
  check(ort->GetTensorMutableData(value, &data));
  for (size_t i = 0; i < count; i++) {
    if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) ((float *)data)[i] = 1;
    else if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64) ((int64_t *)data)[i] = 1;
    else fail("this example takes only float32 and int64");
  }
  return value;
}

static void print_output(const char *name, OrtValue *value) {
  OrtTensorTypeAndShapeInfo *tensor;
  ONNXTensorElementDataType type;
  size_t count;
  void *data;
  check(ort->GetTensorTypeAndShape(value, &tensor));
  check(ort->GetTensorElementType(tensor, &type));
  check(ort->GetTensorShapeElementCount(tensor, &count));
  ort->ReleaseTensorTypeAndShapeInfo(tensor);
  check(ort->GetTensorMutableData(value, &data));
  printf("%s:", name);
  for (size_t i = 0; type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && i < count && i < PRINTED; i++)
    printf(" %g", ((float *)data)[i]);
  printf("\n");
}

static void run_once(OrtSession *session) {
  OrtAllocator *allocator;
  size_t input_count, output_count;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->SessionGetInputCount(session, &input_count));
  check(ort->SessionGetOutputCount(session, &output_count));
  const size_t count = input_count + output_count;
  if (count > MOST_VALUES) fail("the model has too many inputs and outputs");

  /* The inputs, then the outputs. */
  char *names[MOST_VALUES];
  OrtValue *values[MOST_VALUES] = {NULL};
  for (size_t i = 0; i < input_count; i++) {
    check(ort->SessionGetInputName(session, i, allocator, &names[i]));
    values[i] = ones_for(session, i, allocator);
  }
  for (size_t i = 0; i < output_count; i++)
    check(ort->SessionGetOutputName(session, i, allocator, &names[input_count + i]));
  check(ort->Run(session, NULL, (const char *const *)names, (const OrtValue *const *)values,
                 input_count, (const char *const *)names + input_count, output_count,
                 values + input_count));
  for (size_t i = 0; i < count; i++) {
    if (i >= input_count) print_output(names[i], values[i]);
    ort->ReleaseValue(values[i]);
    allocator->Free(allocator, names[i]);
  }
}

int main(int argc, char **argv) {
  if (argc != 3) fail("usage: run LIBRARY MODEL");
  if (!(ort = OrtGetApiBase()->GetApi(ORT_API_VERSION))) fail("ONNX Runtime is too old");
  OrtEnv *env;
  OrtSessionOptions *options;
  OrtSession *session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
  check(ort->CreateSessionOptions(&options));
  use_omep(env, options, argv[1]);
  check(ort->CreateSession(env, argv[2], options, &session));
  run_once(session);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  check(ort->UnregisterExecutionProviderLibrary(env, "OnnxMlirProvider"));
  ort->ReleaseEnv(env);
  return 0;
}
