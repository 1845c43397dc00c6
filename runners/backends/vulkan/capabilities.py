"""What each SPIR-V capability needs of a device, from the Vulkan specification's "SPIR-V Environment"."""

# Every device with Vulkan 1.2 has these, or they go with something that is checked otherwise.
_ALWAYS = {0, 1, 50, 51, 61, 4437, 5301, *range(4464, 4469)}
_NEEDS = {
    9: "shaderFloat16",
    10: "shaderFloat64",
    11: "shaderInt64",
    12: "shaderBufferInt64Atomics",
    22: "shaderInt16",
    28: "shaderUniformBufferArrayDynamicIndexing",
    30: "shaderStorageBufferArrayDynamicIndexing",
    39: "shaderInt8",
    62: "subgroupVote",
    63: "subgroupArithmetic",
    64: "subgroupBallot",
    65: "subgroupShuffle",
    66: "subgroupShuffleRelative",
    67: "subgroupClustered",
    68: "subgroupQuad",
    4212: "shaderFloat8",
    4213: "shaderFloat8CooperativeMatrix",
    4423: "VK_EXT_shader_subgroup_ballot",
    4428: "workgroupMemoryExplicitLayout",
    4429: "workgroupMemoryExplicitLayout8BitAccess",
    4430: "workgroupMemoryExplicitLayout16BitAccess",
    4431: "VK_EXT_shader_subgroup_vote",
    4433: "storageBuffer16BitAccess",
    4434: "uniformAndStorageBuffer16BitAccess",
    4435: "storagePushConstant16",
    4441: "variablePointersStorageBuffer",
    4442: "variablePointers",
    4448: "storageBuffer8BitAccess",
    4449: "uniformAndStorageBuffer8BitAccess",
    4450: "storagePushConstant8",
    5055: "VK_KHR_shader_clock",
    5116: "shaderBFloat16Type",
    5117: "shaderBFloat16DotProduct",
    5118: "shaderBFloat16CooperativeMatrix",
    5297: "VK_NV_shader_subgroup_partitioned",
    5302: "runtimeDescriptorArray",
    5306: "shaderUniformBufferArrayNonUniformIndexing",
    5308: "shaderStorageBufferArrayNonUniformIndexing",
    5345: "vulkanMemoryModel",
    5346: "vulkanMemoryModelDeviceScope",
    5347: "bufferDeviceAddress",
    5357: "VK_NV_cooperative_matrix",
    5373: "shaderSMBuiltins",
    5430: "cooperativeMatrixReductions",
    5431: "cooperativeMatrixConversions",
    5432: "cooperativeMatrixPerElementOperations",
    5434: "cooperativeMatrixBlockLoads",
    5629: "shaderExpectAssume",
    6022: "cooperativeMatrix",
    6026: "shaderSubgroupRotate",
    6029: "shaderFloatControls2",
    **dict.fromkeys((5433, 5439), "cooperativeMatrixTensorAddressing"),
    **dict.fromkeys(range(6016, 6020), "shaderIntegerDotProduct"),
    **dict.fromkeys((6033, 6034), "VK_EXT_shader_atomic_float"),
    **dict.fromkeys((5612, 5613, 5616, 6095), "VK_EXT_shader_atomic_float2"),
}


def need_of(capability: int) -> str | None:
    """A capability that gate cannot enable is a need that no device meets, since to use it is undefined."""
    if capability in _ALWAYS:
        return None
    return _NEEDS.get(capability, f"SPIR-V capability {capability}, which gate cannot enable")
