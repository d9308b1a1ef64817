/* The part of onnx-mlir's runtime that the adapter uses. Every library that it links holds this. */
#ifndef OMEP_ONNX_MLIR_OM_TENSOR_H
#define OMEP_ONNX_MLIR_OM_TENSOR_H

#include "region_abi.h"

typedef struct OMTensor OMTensor;
typedef struct OMTensorList OMTensorList;

OMTensor *omTensorCreate(void *data, const int64_t *shape, int64_t rank, int type);
void omTensorDestroy(OMTensor *);
void *omTensorGetDataPtr(const OMTensor *);
void *omTensorGetAllocatedPtr(const OMTensor *);
const int64_t *omTensorGetShape(const OMTensor *);
int64_t omTensorGetRank(const OMTensor *);
int omTensorGetDataType(const OMTensor *);
int64_t omTensorGetOwning(const OMTensor *);
void omTensorSetOwning(OMTensor *, int64_t owning);
OMTensorList *omTensorListCreate(OMTensor **tensors, int64_t count);
void omTensorListDestroy(OMTensorList *);
int64_t omTensorListGetSize(const OMTensorList *);
OMTensor *omTensorListGetOmtByIndex(const OMTensorList *, int64_t index);

static inline omep_tensor view_of(const OMTensor *tensor) {
  return (omep_tensor){omTensorGetDataPtr(tensor), omTensorGetShape(tensor),
                       omTensorGetRank(tensor)};
}

#endif
