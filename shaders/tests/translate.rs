//! Every shader is valid WGSL and translates for each graphics API. Only the subgroup form of a
//! reduction may need an optional capability.

mod common;

use common::{INDEXED_PLACES, storing_to, validated};
use naga::back::{hlsl, msl, spv};
use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{
    AddressSpace, BinaryOperator, Block, Expression, Function, Handle, Module, ScalarKind,
    Statement, TypeInner,
};
use samebits_shaders::{Form, Kernel, MAX_BINDINGS, Params};

/// The entry point too.
fn functions<'a>(
    module: &'a Module,
    info: &'a ModuleInfo,
) -> impl Iterator<Item = (&'a Function, &'a FunctionInfo)> {
    let called = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    called.chain([(&module.entry_points[0].function, info.get_entry_point(0))])
}

#[test]
fn every_shader_translates_to_spirv_msl_and_hlsl() {
    for (kernel, form) in Kernel::all() {
        let (module, info) = validated(kernel, form);
        let words = spv::write_vec(&module, &info, &spv::Options::default(), None).unwrap();
        assert_eq!(words[0], 0x0723_0203, "{kernel:?}: not SPIR-V");

        let options = msl::Options { lang_version: (2, 0), ..Default::default() };
        let (metal, entries) =
            msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(
            entries.entry_point_names[0].is_ok() && metal.contains("kernel void"),
            "{kernel:?}"
        );

        let mut text = String::new();
        let (options, pipeline) = (hlsl::Options::default(), hlsl::PipelineOptions::default());
        let entries =
            hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None).unwrap();
        assert!(
            entries.entry_point_names[0].is_ok() && text.contains("[numthreads("),
            "{kernel:?}"
        );
    }
}

#[test]
fn every_shader_fits_the_default_limits_and_the_uniform_block() {
    assert_eq!(size_of::<Params>() % 256, 0);
    for (kernel, form) in Kernel::all() {
        let (module, _) = validated(kernel, form);
        let bytes_in = |space| -> u32 {
            let variables =
                module.global_variables.iter().filter(|(_, global)| global.space == space);
            variables.map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx())).sum()
        };
        assert!(kernel.bindings().len() <= MAX_BINDINGS, "{kernel:?}");
        assert!(bytes_in(AddressSpace::WorkGroup) <= 16384, "{kernel:?}");
        assert!(bytes_in(AddressSpace::Uniform) as usize <= size_of::<Params>(), "{kernel:?}");
        assert!(module.entry_points[0].workgroup_size.iter().product::<u32>() <= 256, "{kernel:?}");
    }
}

#[test]
fn only_the_native_form_computes_with_floats() {
    for (kernel, form) in Kernel::all() {
        let (module, info) = validated(kernel, form);
        let has_floats = module.functions.iter().any(|(handle, function)| {
            function.expressions.iter().any(|(expression, _)| {
                let inner: &TypeInner = info[handle][expression].ty.inner_with(&module.types);
                inner.scalar_kind() == Some(ScalarKind::Float)
            })
        });
        assert_eq!(has_floats, form == Form::Native, "{kernel:?}");
    }
}

/// In MSL, & and | of bools give an int. naga puts that between a struct's braces, where it may not
/// narrow, unless a `let` has given it a type.
#[test]
fn no_struct_is_built_from_an_unnamed_bitwise_bool() {
    for (kernel, form) in Kernel::all() {
        let (module, info) = validated(kernel, form);
        for (function, info) in functions(&module, &info) {
            for (_, expression) in function.expressions.iter() {
                let Expression::Compose { components, .. } = expression else { continue };
                let narrows = components.iter().any(|&part| {
                    use BinaryOperator::{And, InclusiveOr};
                    matches!(
                        function.expressions[part],
                        Expression::Binary { op: And | InclusiveOr, .. }
                    ) && *info[part].ty.inner_with(&module.types)
                        == TypeInner::Scalar(naga::Scalar::BOOL)
                        && !function.named_expressions.contains_key(&part)
                });
                assert!(!narrows, "{kernel:?}, {form}: in {:?}", function.name);
            }
        }
    }
}

/// The pointers that a block stores through, at any depth.
fn stored_to(block: &Block) -> Vec<Handle<Expression>> {
    let of_statement = |statement: &Statement| match statement {
        Statement::Store { pointer, .. } => vec![*pointer],
        Statement::Block(inner) => stored_to(inner),
        Statement::If { accept: first, reject: second, .. }
        | Statement::Loop { body: first, continuing: second, .. } => {
            [stored_to(first), stored_to(second)].concat()
        }
        Statement::Switch { cases, .. } => {
            cases.iter().flat_map(|case| stored_to(&case.body)).collect()
        }
        _ => Vec::new(),
    };
    block.iter().flat_map(of_statement).collect()
}

/// The functions with a store that FXC refuses. In an invocation's own variables, it stores by a
/// run-time index only to an array that is in no struct. For the rest it must unroll the loop over
/// the index, and it cannot unroll naga's loops.
fn with_unaddressable_stores<'a>(module: &'a Module, info: &'a ModuleInfo) -> Vec<&'a str> {
    let has_one = |(function, info): &(&Function, &FunctionInfo)| {
        stored_to(&function.body).into_iter().any(|mut pointer| {
            let mut is_indexed = false;
            while let Expression::Access { base, .. } | Expression::AccessIndex { base, .. } =
                function.expressions[pointer]
            {
                is_indexed |= matches!(function.expressions[pointer], Expression::Access { .. });
                let outer = info[base].ty.inner_with(&module.types);
                let space = outer.pointer_space().unwrap();
                let is_own = matches!(space, AddressSpace::Function | AddressSpace::Private);
                let outer = outer.pointer_base_type().unwrap();
                let is_array = matches!(outer.inner_with(&module.types), TypeInner::Array { .. });
                if is_indexed && is_own && !is_array {
                    return true;
                }
                pointer = base;
            }
            false
        })
    };
    let found = functions(module, info).filter(has_one);
    found.map(|(function, _)| function.name.as_deref().unwrap()).collect()
}

/// Where this fails for a vector, `select` the whole of it.
#[test]
fn no_shader_has_a_store_that_fxc_refuses() {
    for (place, is_taken) in INDEXED_PLACES {
        let (module, info) = storing_to(place);
        assert_eq!(with_unaddressable_stores(&module, &info).is_empty(), is_taken, "{place}");
    }
    for (kernel, form) in Kernel::all() {
        let (module, info) = validated(kernel, form);
        let found = with_unaddressable_stores(&module, &info);
        assert!(found.is_empty(), "{kernel:?}, {form}: in {found:?}");
    }
}
