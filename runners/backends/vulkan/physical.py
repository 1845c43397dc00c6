"""Finding Vulkan devices, and what each one is and can do."""

import re
import uuid
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import vulkan as vk
from vulkan import ffi

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device
from gate.runners.backends.vulkan import STATISTICS, VALIDATION_LAYER
from gate.runners.system import hardware

VULKAN_1_2, VULKAN_1_3 = vk.VK_MAKE_VERSION(1, 2, 0), vk.VK_MAKE_VERSION(1, 3, 0)
NVIDIA = 0x10DE
NV_MATRIX_FEATURES = vk.VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_NV

# The extensions that are enabled where present, each with the struct of its features.
EXTENSIONS = {
    "VK_KHR_cooperative_matrix": "CooperativeMatrixFeaturesKHR",
    "VK_NV_cooperative_matrix": "CooperativeMatrixFeaturesNV",
    "VK_NV_shader_sm_builtins": "ShaderSMBuiltinsFeaturesNV",
    "VK_NV_shader_subgroup_partitioned": None,
    "VK_EXT_shader_subgroup_ballot": None,
    "VK_EXT_shader_subgroup_vote": None,
    STATISTICS: "PipelineExecutablePropertiesFeaturesKHR",
    "VK_EXT_shader_atomic_float": "ShaderAtomicFloatFeaturesEXT",
    "VK_EXT_shader_atomic_float2": "ShaderAtomicFloat2FeaturesEXT",
    "VK_KHR_shader_clock": "ShaderClockFeaturesKHR",
    "VK_KHR_shader_non_semantic_info": None,
    "VK_KHR_shader_subgroup_uniform_control_flow": "ShaderSubgroupUniformControlFlowFeaturesKHR",
    "VK_KHR_workgroup_memory_explicit_layout": "WorkgroupMemoryExplicitLayoutFeaturesKHR",
    "VK_KHR_portability_subset": None,
}
EXTENSIONS_BEFORE_1_3 = {
    "VK_KHR_shader_integer_dot_product": "ShaderIntegerDotProductFeatures",
    "VK_EXT_subgroup_size_control": "SubgroupSizeControlFeatures",
}
# These are newer than the `vulkan` package's headers: each has its struct's sType, and its members in order.
NEWER_EXTENSIONS = {
    "VK_KHR_shader_bfloat16": (
        1000141000,
        "shaderBFloat16Type shaderBFloat16DotProduct shaderBFloat16CooperativeMatrix",
    ),
    "VK_KHR_shader_subgroup_rotate": (1000416000, "shaderSubgroupRotate shaderSubgroupRotateClustered"),
    "VK_KHR_shader_maximal_reconvergence": (1000434000, "shaderMaximalReconvergence"),
    "VK_KHR_shader_float_controls2": (1000528000, "shaderFloatControls2"),
    "VK_KHR_shader_expect_assume": (1000544000, "shaderExpectAssume"),
    "VK_EXT_shader_float8": (1000567000, "shaderFloat8 shaderFloat8CooperativeMatrix"),
    "VK_NV_cooperative_matrix2": (
        1000593000,
        "cooperativeMatrixWorkgroupScope cooperativeMatrixFlexibleDimensions cooperativeMatrixReductions "
        "cooperativeMatrixConversions cooperativeMatrixPerElementOperations "
        "cooperativeMatrixTensorAddressing cooperativeMatrixBlockLoads",
    ),
}
SUBGROUP_OPERATIONS = [  # in the order of their bits
    f"subgroup{name}"
    for name in ("Basic", "Vote", "Arithmetic", "Ballot", "Shuffle", "ShuffleRelative", "Clustered", "Quad")
]
_COMPONENTS = ("f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")
_SIZED_NEED = re.compile(r"subgroupSize\d+|cooperativeMatrix(_\d+x\d+x\d+)?_[fiu]\d+_[fiu]\d+")


@dataclass(frozen=True)
class Physical:
    handle: Any
    device: Device
    extensions: list[str]
    feature_chain: list[Any]  # VkPhysicalDeviceFeatures2 and all that it points to
    max_local_sizes: tuple[int, ...]  # of a workgroup, along each axis
    max_invocations: int  # in a workgroup


def find_all(*, validation: bool = False) -> list[Physical]:
    instance = _create_instance(validation)
    try:
        handles = vk.vkEnumeratePhysicalDevices(instance)
    except vk.VkError:
        handles = []
    usable = [h for h in handles if vk.vkGetPhysicalDeviceProperties(h).apiVersion >= VULKAN_1_2]
    if not usable:
        reason = "no device has Vulkan 1.2" if len(handles) else "no Vulkan driver found a device"
        raise DeviceUnavailable(reason)
    return [_inspect(instance, handle, index) for index, handle in enumerate(usable)]


def _create_instance(validation: bool) -> Any:
    application = vk.VkApplicationInfo(pApplicationName="gate", apiVersion=VULKAN_1_3)
    offered = [extension.extensionName for extension in vk.vkEnumerateInstanceExtensionProperties(None)]
    portable = [name for name in offered if name == "VK_KHR_portability_enumeration"]  # for MoltenVK
    info = vk.VkInstanceCreateInfo(
        flags=len(portable),
        pApplicationInfo=application,
        ppEnabledLayerNames=[VALIDATION_LAYER] if validation else None,
        ppEnabledExtensionNames=portable or None,
    )
    try:
        return vk.vkCreateInstance(info, None)
    except vk.VkErrorLayerNotPresent:
        raise DeviceUnavailable("the validation layer is not installed (vulkan-validationlayers)") from None
    except vk.VkError as error:
        reason = f"no Vulkan driver is installed, or none loads ({type(error).__name__})"
        raise DeviceUnavailable(reason) from None


def _chain(*names: str) -> list[Any]:
    structs = [getattr(vk, f"VkPhysicalDevice{name}")() for name in names]
    for struct, following in pairwise(structs):
        struct.pNext = ffi.addressof(following)
    return structs


def _append_newer(chain: list[Any], extension: str) -> Any:
    """Add the struct of its features to the chain. The caller keeps the result alive."""
    structure_type, members = NEWER_EXTENSIONS[extension]
    structs = ffi.new("VkBaseOutStructure[]", 1 + len(members.split()))  # the others are room for the members
    structs[0].sType = structure_type
    chain[-1].pNext = structs
    chain.append(structs[0])
    return structs


def _fields(struct: Any) -> list[str]:
    return [name for name, _ in ffi.typeof(struct).fields if name not in ("sType", "pNext")]


def _float_controls(properties: Any) -> list[str]:
    return [name for name in _fields(properties) if re.fullmatch(r"shader\w+Float\d\d", name)]


def is_need(name: str) -> bool:
    """Whether any device could meet this need."""
    return bool(_SIZED_NEED.fullmatch(name)) or name in all_needs()


def all_needs() -> list[str]:
    extensions = EXTENSIONS | EXTENSIONS_BEFORE_1_3
    structs = ["Features", "Vulkan11Features", "Vulkan12Features", "Vulkan13Features"]
    structs += [struct for struct in extensions.values() if struct]
    features = [name for struct in structs for name in _fields(_chain(struct)[0])]
    features += [name for _, members in NEWER_EXTENSIONS.values() for name in members.split()]
    return [
        *features,
        *extensions,
        *NEWER_EXTENSIONS,
        *SUBGROUP_OPERATIONS,
        *_float_controls(_chain("Vulkan12Properties")[0]),
    ]


def _inspect(instance: Any, handle: Any, index: int) -> Physical:
    chain = _chain("Properties2", "Vulkan11Properties", "Vulkan12Properties")
    vk.vkGetPhysicalDeviceProperties2(handle, ffi.addressof(chain[0]))
    core, v11, v12 = chain[0].properties, chain[1], chain[2]

    modern = core.apiVersion >= VULKAN_1_3
    offered = {extension.extensionName for extension in vk.vkEnumerateDeviceExtensionProperties(handle, None)}
    wanted = EXTENSIONS if modern else EXTENSIONS | EXTENSIONS_BEFORE_1_3
    extensions = [name for name in wanted if name in offered]
    versions = [f"Vulkan1{minor}Features" for minor in ("123" if modern else "12")]
    features = _chain("Features2", *versions, *(struct for name in extensions if (struct := wanted[name])))
    linked = list(features)
    newer = {name: _append_newer(linked, name) for name in NEWER_EXTENSIONS if name in offered}
    extensions += newer
    vk.vkGetPhysicalDeviceFeatures2(handle, ffi.addressof(features[0]))
    features[0].features.robustBufferAccess = False  # it would hide stray reads and writes

    # NVIDIA's older extension has a feature of the same name, which must not stand for this one.
    features = [s for s in linked[: len(features)] if s.sType != NV_MATRIX_FEATURES]
    has_matrices = any(getattr(struct, "cooperativeMatrix", False) for struct in features)
    matrices = _cooperative_matrices(instance, handle) if has_matrices else []
    met = [*extensions, f"subgroupSize{v11.subgroupSize}"]
    if modern:
        met += EXTENSIONS_BEFORE_1_3
    for struct in (features[0].features, *features[1:]):
        met += [name for name in _fields(struct) if getattr(struct, name)]
    for extension, structs in newer.items():
        members = ffi.cast("VkBool32 *", structs + 1)
        met += [name for at, name in enumerate(NEWER_EXTENSIONS[extension][1].split()) if members[at]]
    met += [name for name in _float_controls(v12) if getattr(v12, name)]
    operations = v11.subgroupSupportedOperations
    met += [name for bit, name in enumerate(SUBGROUP_OPERATIONS) if operations >> bit & 1]
    for matrix in matrices:
        met.append("cooperativeMatrix_{operands}_{accumulate}".format(**matrix))
        met.append("cooperativeMatrix_{m}x{n}x{k}_{operands}_{accumulate}".format(**matrix))

    name, identity = _text(core.deviceName), str(uuid.UUID(bytes=bytes(v11.deviceUUID)))
    card = hardware.nvml_card(identity) if core.vendorID == NVIDIA else hardware.NvidiaCard()
    family, version = driver_identity(_text(v12.driverName), _text(v12.driverInfo), core.driverVersion)
    compiler = re.search(r"LLVM [\d.]+(, \d+ bits)?", f"{name} {_text(v12.driverInfo)}")
    limits = core.limits
    device = Device(
        "vulkan",
        index,
        name,
        "software" if core.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU else "gpu",
        memory_bytes=min(_largest_local_heap(handle), v11.maxMemoryAllocationSize),
        card_bytes=_largest_local_heap(handle),
        max_array_bytes=limits.maxStorageBufferRange,
        uuid=identity,
        architecture=card.architecture,
        driver_family=family,
        driver_version=version,
        compiler=compiler[0] if compiler else "",
        power_profile=card.power_profile,
        features=tuple(sorted(set(met))),
        properties={
            "pci_id": f"{core.vendorID:04x}:{core.deviceID:04x}",
            "api_version": f"{core.apiVersion >> 22}.{core.apiVersion >> 12 & 0x3FF}",
            "subgroup_size": v11.subgroupSize,
            "max_grid": list(limits.maxComputeWorkGroupCount),
            "max_workgroup_size": min(
                limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]
            ),
            "max_shared_bytes": limits.maxComputeSharedMemorySize,
            "max_push_constant_bytes": limits.maxPushConstantsSize,
            "timestamp_ns": limits.timestampPeriod,
            "cooperative_matrices": matrices,
        },
    )
    max_sizes = tuple(limits.maxComputeWorkGroupSize)
    alive = [*linked, *newer.values()]
    return Physical(handle, device, extensions, alive, max_sizes, limits.maxComputeWorkGroupInvocations)


def _text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def driver_identity(name: str, info: str, packed_version: int) -> tuple[str, str]:
    """A driver's family and version. Old Mesa packs 0.0.1 whatever it is, so the text comes first."""
    if mesa := re.search(r"Mesa (\d+\.\d+\.\d+(?:-devel)?)", info):
        return f"Mesa {name.removesuffix(' Mesa driver')}", mesa[1]
    if leading := re.match(r"\d+(\.\w+)+", info):
        return name, leading[0]
    if name.startswith("Intel"):
        return name, f"{packed_version >> 14}.{packed_version & 0x3FFF}"
    return name, f"{packed_version >> 22}.{packed_version >> 12 & 0x3FF}.{packed_version & 0xFFF}"


def _largest_local_heap(handle: Any) -> int:
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    heaps = [memory.memoryHeaps[index] for index in range(memory.memoryHeapCount)]
    local = (heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
    return int(max(local, default=0))  # RADV's null device has none


def _cooperative_matrices(instance: Any, handle: Any) -> list[dict[str, int | str]]:
    # The package's own wrapper leaves sType unset, which drivers may reject.
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance, name.encode()))
    count = ffi.new("uint32_t *")
    query(handle, count, ffi.NULL)
    structure_type = vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
    listed = ffi.new("VkCooperativeMatrixPropertiesKHR[]", [{"sType": structure_type}] * count[0])
    query(handle, count, listed)
    return [
        {
            "m": m.MSize,
            "n": m.NSize,
            "k": m.KSize,
            "operands": _COMPONENTS[m.AType],
            "accumulate": _COMPONENTS[m.CType],
        }
        for m in listed
        if m.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and (m.AType, m.CType) == (m.BType, m.ResultType)
        and max(m.AType, m.CType) < len(_COMPONENTS)
    ]
