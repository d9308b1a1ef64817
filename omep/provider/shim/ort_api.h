/* The part of ONNX Runtime's C interface that the provider uses. Its wheel has no headers, but
 * its function tables only ever grow, so an entry's position is all that is needed. */
#ifndef OMEP_ORT_API_H
#define OMEP_ORT_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "platform/system.h"

#define ORT_VERSION 24

enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum { ORT_DEVICE_CPU = 0 };
enum { ORT_LOG_INFO = 1, ORT_LOG_WARNING };
enum {
  ORT_INT = 1,
  ORT_INTS,
  ORT_FLOAT,
  ORT_FLOATS,
  ORT_STRING,
  ORT_STRINGS,
  ORT_GRAPH,
  ORT_TENSOR
};
enum { ORT_TYPE_TENSOR = 1 };

typedef struct ort_status *ort_status; /* null for success */
typedef void *ort_object;
typedef const char *text;

/* Position in OrtApi, result, name, parameters. */
#define ORT_FUNCTIONS(F)                                                                       \
  F(0, ort_status, CreateStatus, (int, text))                                                  \
  F(2, text, GetErrorMessage, (ort_status))                                                    \
  F(10, ort_status, CreateSessionOptions, (ort_object *))                                      \
  F(12, ort_status, CloneSessionOptions, (ort_object, ort_object *))                           \
  F(24, ort_status, SetIntraOpNumThreads, (ort_object, int))                                   \
  F(39, ort_status, CreateRunOptions, (ort_object *))                                          \
  F(46, ort_status, RunOptionsSetTerminate, (ort_object))                                      \
  F(49, ort_status, CreateTensorWithDataAsOrtValue,                                            \
    (ort_object, void *, size_t, const int64_t *, size_t, int, ort_object *))                  \
  F(51, ort_status, GetTensorMutableData, (ort_object, void **))                               \
  F(55, ort_status, CastTypeInfoToTensorInfo, (ort_object, ort_object *))                      \
  F(56, ort_status, GetOnnxTypeFromTypeInfo, (ort_object, int *))                              \
  F(60, ort_status, GetTensorElementType, (ort_object, int *))                                 \
  F(61, ort_status, GetDimensionsCount, (ort_object, size_t *))                                \
  F(62, ort_status, GetDimensions, (ort_object, int64_t *, size_t))                            \
  F(63, ort_status, GetSymbolicDimensions, (ort_object, text *, size_t))                       \
  F(69, ort_status, CreateCpuMemoryInfo, (int, int, ort_object *))                             \
  F(90, ort_status, KernelContext_GetInput, (ort_object, size_t, ort_object *))                \
  F(91, ort_status, KernelContext_GetOutput,                                                   \
    (ort_object, size_t, const int64_t *, size_t, ort_object *))                               \
  F(93, void, ReleaseStatus, (ort_status))                                                     \
  F(94, void, ReleaseMemoryInfo, (ort_object))                                                 \
  F(96, void, ReleaseValue, (ort_object))                                                      \
  F(97, void, ReleaseRunOptions, (ort_object))                                                 \
  F(100, void, ReleaseSessionOptions, (ort_object))                                            \
  F(150, ort_status, AddInitializer, (ort_object, text, ort_object))                           \
  F(211, ort_status, CreateOpAttr, (text, const void *, int, int, ort_object *))               \
  F(212, void, ReleaseOpAttr, (ort_object))                                                    \
  F(247, ort_status, Logger_LogMessage, (ort_object, int, text, const path_char *, int, text)) \
  F(272, ort_status, ReadOpAttr, (ort_object, int, void *, size_t, size_t *))                  \
  F(274, ort_status, KernelContext_ParallelFor,                                                \
    (ort_object, void (*)(void *, size_t), size_t, size_t, void *))                            \
  F(289, ort_status, GetValueInfoName, (ort_object, text *))                                   \
  F(290, ort_status, GetValueInfoTypeInfo, (ort_object, ort_object *))                         \
  F(291, void *const *, GetModelEditorApi, (void))                                             \
  F(295, void, CreateKeyValuePairs, (ort_object *))                                            \
  F(296, void, AddKeyValuePair, (ort_object, text, text))                                      \
  F(298, void, GetKeyValuePairs, (ort_object, const text **, const text **, size_t *))         \
  F(300, void, ReleaseKeyValuePairs, (ort_object))                                             \
  F(307, int, HardwareDevice_Type, (ort_object))                                               \
  F(317, void *const *, GetEpApi, (void))                                                      \
  F(318, ort_status, GetTensorSizeInBytes, (ort_object, size_t *))                             \
  F(326, ort_status, ValueInfo_GetInitializerValue, (ort_object, ort_object *))                \
  F(327, ort_status, ValueInfo_GetExternalInitializerInfo, (ort_object, ort_object *))         \
  F(331, ort_status, ValueInfo_IsConstantInitializer, (ort_object, bool *))                    \
  F(333, ort_status, Graph_GetName, (ort_object, text *))                                      \
  F(334, ort_status, Graph_GetModelPath, (ort_object, const path_char **))                     \
  F(336, ort_status, Graph_GetNumOperatorSets, (ort_object, size_t *))                         \
  F(337, ort_status, Graph_GetOperatorSets, (ort_object, text *, int64_t *, size_t))           \
  F(338, ort_status, Graph_GetNumInputs, (ort_object, size_t *))                               \
  F(339, ort_status, Graph_GetInputs, (ort_object, ort_object *, size_t))                      \
  F(340, ort_status, Graph_GetNumOutputs, (ort_object, size_t *))                              \
  F(341, ort_status, Graph_GetOutputs, (ort_object, ort_object *, size_t))                     \
  F(344, ort_status, Graph_GetNumNodes, (ort_object, size_t *))                                \
  F(345, ort_status, Graph_GetNodes, (ort_object, ort_object *, size_t))                       \
  F(346, ort_status, Graph_GetParentNode, (ort_object, ort_object *))                          \
  F(348, ort_status, Node_GetId, (ort_object, size_t *))                                       \
  F(349, ort_status, Node_GetName, (ort_object, text *))                                       \
  F(350, ort_status, Node_GetOperatorType, (ort_object, text *))                               \
  F(351, ort_status, Node_GetDomain, (ort_object, text *))                                     \
  F(353, ort_status, Node_GetNumInputs, (ort_object, size_t *))                                \
  F(354, ort_status, Node_GetInputs, (ort_object, ort_object *, size_t))                       \
  F(355, ort_status, Node_GetNumOutputs, (ort_object, size_t *))                               \
  F(356, ort_status, Node_GetOutputs, (ort_object, ort_object *, size_t))                      \
  F(357, ort_status, Node_GetNumImplicitInputs, (ort_object, size_t *))                        \
  F(358, ort_status, Node_GetImplicitInputs, (ort_object, ort_object *, size_t))               \
  F(359, ort_status, Node_GetNumAttributes, (ort_object, size_t *))                            \
  F(360, ort_status, Node_GetAttributes, (ort_object, ort_object *, size_t))                   \
  F(361, ort_status, Node_GetAttributeByName, (ort_object, text, ort_object *))                \
  F(362, ort_status, OpAttr_GetTensorAttributeAsOrtValue, (ort_object, ort_object *))          \
  F(363, ort_status, OpAttr_GetType, (ort_object, int *))                                      \
  F(364, ort_status, OpAttr_GetName, (ort_object, text *))                                     \
  F(365, ort_status, Node_GetNumSubgraphs, (ort_object, size_t *))                             \
  F(366, ort_status, Node_GetSubgraphs, (ort_object, ort_object *, size_t, text *))            \
  F(368, ort_status, Node_GetEpName, (ort_object, text *))                                     \
  F(369, void, ReleaseExternalInitializerInfo, (ort_object))                                   \
  F(370, const path_char *, ExternalInitializerInfo_GetFilePath, (ort_object))                 \
  F(371, int64_t, ExternalInitializerInfo_GetFileOffset, (ort_object))                         \
  F(378, ort_status, GetTensorData, (ort_object, const void **))                               \
  F(379, ort_status, GetSessionOptionsConfigEntries, (ort_object, ort_object *))               \
  F(390, bool, TensorTypeAndShape_HasShape, (ort_object))                                      \
  F(414, ort_status, GetTensorElementTypeAndShapeDataReference,                                \
    (ort_object, int *, const int64_t **, size_t *))

/* Positions in OrtEpApi. */
#define ORT_EP_FUNCTIONS(F)                                                                    \
  F(0, ort_status, CreateEpDevice, (void *, ort_object, ort_object, ort_object, ort_object *)) \
  F(2, ort_status, EpGraphSupportInfo_AddNodesToFuse,                                          \
    (ort_object, const ort_object *, size_t, const void *))

/* Positions in OrtModelEditorApi. */
#define ORT_EDITOR_FUNCTIONS(F)                                                          \
  F(6, ort_status, CreateNode,                                                           \
    (text, text, text, const text *, size_t, const text *, size_t, ort_object *, size_t, \
     ort_object *))

typedef struct {
#define DECLARE(position, result, name, parameters) result(*name) parameters;
  ORT_FUNCTIONS(DECLARE) ORT_EP_FUNCTIONS(DECLARE) ORT_EDITOR_FUNCTIONS(DECLARE)
#undef DECLARE
} ort_functions;

typedef struct {
  void *const *(*GetApi)(uint32_t version);
} ort_api_base;

/* The structs that the provider fills in. Entries that it leaves null have no type here. */

typedef struct {
  uint32_t ort_version_supported;
  bool drop_constant_initializers;
} ort_node_fusion_options;

typedef struct ort_node_compute_info ort_node_compute_info;
struct ort_node_compute_info {
  uint32_t ort_version_supported;
  ort_status (*CreateState)(ort_node_compute_info *, ort_object context, void **state);
  ort_status (*Compute)(ort_node_compute_info *, void *state, ort_object context);
  void (*ReleaseState)(ort_node_compute_info *, void *state);
};

typedef struct ort_ep ort_ep;
struct ort_ep {
  uint32_t ort_version_supported;
  text (*GetName)(const void *);
  ort_status (*GetCapability)(ort_ep *, ort_object graph, ort_object support);
  ort_status (*Compile)(ort_ep *, ort_object *graphs, ort_object *fused_nodes, size_t count,
                        ort_node_compute_info **, ort_object *context_nodes);
  void (*ReleaseNodeComputeInfos)(ort_ep *, ort_node_compute_info **, size_t count);
  void *GetPreferredDataLayout, *ShouldConvertDataLayoutForOp, *SetDynamicOptions;
  ort_status (*OnRunStart)(ort_ep *, ort_object run_options);
  ort_status (*OnRunEnd)(ort_ep *, ort_object run_options, bool sync_stream);
  void *CreateAllocator, *CreateSyncStreamForDevice;
  text (*GetCompiledModelCompatibilityInfo)(ort_ep *, ort_object graph);
  void *later_entries[48];
};

typedef struct ort_ep_factory ort_ep_factory;
struct ort_ep_factory {
  uint32_t ort_version_supported;
  text (*GetName)(const void *);
  text (*GetVendor)(const void *);
  ort_status (*GetSupportedDevices)(ort_ep_factory *, const ort_object *devices, size_t count,
                                    ort_object *supported, size_t room, size_t *supported_count);
  ort_status (*CreateEp)(ort_ep_factory *, const ort_object *devices, const ort_object *metadata,
                         size_t count, ort_object session_options, ort_object logger, ort_ep **);
  void (*ReleaseEp)(ort_ep_factory *, ort_ep *);
  uint32_t (*GetVendorId)(const void *);
  text (*GetVersion)(const void *);
  ort_status (*ValidateCompiledModelCompatibilityInfo)(ort_ep_factory *, const ort_object *devices,
                                                       size_t count, text info, int *verdict);
  ort_status (*CreateAllocator)(ort_ep_factory *, ort_object, ort_object, ort_object *);
  void (*ReleaseAllocator)(ort_ep_factory *, ort_object);
  ort_status (*CreateDataTransfer)(ort_ep_factory *, ort_object *);
  bool (*IsStreamAware)(const void *);
  void *later_entries[48];
};

#endif
