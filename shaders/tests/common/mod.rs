use naga::Module;
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use samebits_shaders::{Form, Kernel, Merge};

pub fn validated(kernel: Kernel, form: Form) -> (Module, ModuleInfo) {
    let uses_subgroups = kernel.merge() == Some(Merge::Subgroup);
    let capabilities = if uses_subgroups { Capabilities::SUBGROUP } else { Capabilities::empty() };
    validated_source(&format!("{kernel:?}, {form}"), &kernel.source(form), capabilities)
}

fn validated_source(name: &str, source: &str, capabilities: Capabilities) -> (Module, ModuleInfo) {
    let module = naga::front::wgsl::parse_str(source)
        .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), capabilities)
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all())
        .validate(&module)
        .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(source)));
    (module, info)
}

/// Places in [`storing_to`], each with whether FXC can store there.
pub const INDEXED_PLACES: [(&str, bool); 9] = [
    ("vector[i]", false),
    ("private_vector[i]", false),
    ("vectors[1][i]", false),
    ("matrix[i].x", false),
    ("record.list[i]", false),
    ("vectors[i].x", true),
    ("records[i].list[1]", true),
    ("workgroup_vector[i]", true),
    ("data[1][i]", true),
];

/// A shader that stores to `place` in a loop over `i`.
pub fn storing_to(place: &str) -> (Module, ModuleInfo) {
    let source = include_str!("indexed_store.wgsl").replace("PLACE", place);
    validated_source(place, &source, Capabilities::empty())
}
