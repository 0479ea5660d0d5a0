//! Launches.

use std::ffi::c_void;
use std::io::Write;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::context::{Context, current};
use super::module::function_named;
use super::work::{Refusal, Work};
use super::{Handle, Outcome, Status, complain, driver, ensure, entry};
use crate::chip::{MAX_BLOCK, MAX_CLUSTER_SIZE, MAX_GRID, MAX_THREADS_PER_BLOCK};
use crate::fault::Kind;
use crate::footprint::Footprint;
use crate::machine::{Counts, Launch};
use crate::pages::POISON;
use crate::ptx::{Kernel, Module};

/// A launch that has been checked, with a copy of its parameters.
pub struct KernelCall {
    function: Handle,
    module: Arc<Module>,
    index: usize,
    grid: [u32; 3],
    block: [u32; 3],
    cluster: Option<[u32; 3]>,
    dynamic_shared: u32,
    parameters: Vec<u8>,
}

impl KernelCall {
    pub fn name(&self) -> &str {
        &self.module.kernels[self.index].name
    }

    pub fn run(&self, context: &Context) -> Result<Footprint, Refusal> {
        let (name, config) = (self.name(), &driver().map_err(Refusal::Status)?.config);
        function_named(context, self.function)
            .map_err(|_| Refusal::Fault(Kind::UseAfterFree, "its module was unloaded".into()))?;
        let has_defect = |kind| config.has_defect(&format!("{kind}:{name}"));
        if context.has_faulted() || has_defect("idle") {
            return Ok(Footprint::default());
        }
        if has_defect("crash") {
            std::process::abort();
        }
        while has_defect("hang") {
            std::thread::park();
        }
        let launch = Launch {
            kernel: &self.module.kernels[self.index],
            grid: self.grid,
            grid_ends: config.grid_ends,
            block: self.block,
            cluster: self.cluster,
            dynamic_shared: self.dynamic_shared,
            parameters: &self.parameters,
            memory: &context.memory,
            allocations: context.memory.snapshot(),
            is_logged: config.log.is_some(),
        };
        let (counts, footprint, outcome) = launch.run();
        if let Err(report) = outcome {
            complain(report.describe(&launch, &self.module.source));
            context.record_fault(report.kind().into());
        }
        log(name, counts).map_err(Refusal::Status)?;
        Ok(footprint)
    }
}

fn check_shape(kernel: &Kernel, grid: [u32; 3], block: [u32; 3]) -> Outcome {
    let fits = |sizes: [u32; 3], limits: [u32; 3]| {
        (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]))
    };
    let name = &kernel.name;
    ensure(fits(grid, MAX_GRID), format_args!("{name} cannot have a grid of {grid:?}"))?;
    let limit = kernel.max_threads.unwrap_or(u32::MAX).min(MAX_THREADS_PER_BLOCK);
    let is_allowed = fits(block, MAX_BLOCK)
        && block.iter().product::<u32>() <= limit
        && kernel.required_block.is_none_or(|required| required == block);
    ensure(is_allowed, format_args!("{name} cannot have a block of {block:?}"))
}

/// The shape of a launch's clusters, from the kernel or from the launch.
fn cluster_of(
    context: &Context,
    kernel: &Kernel,
    grid: [u32; 3],
    asked: Option<[u32; 3]>,
) -> Outcome<Option<[u32; 3]>> {
    let name = &kernel.name;
    let Some(shape) = asked.or(kernel.required_cluster) else {
        return match kernel.needs_clusters {
            true => Err(Status::InvalidClusterSize.because(format!("{name} needs clusters"))),
            false => Ok(None),
        };
    };
    let limit = kernel.max_cluster_size.unwrap_or(u32::MAX).min(MAX_CLUSTER_SIZE);
    let is_allowed = context.chip.sm >= 90
        && (1..=limit).contains(&shape.into_iter().fold(1, u32::saturating_mul))
        && (0..3).all(|axis| grid[axis].is_multiple_of(shape[axis]))
        && kernel.required_cluster.is_none_or(|required| required == shape);
    if !is_allowed {
        let reason = format!("{name} cannot have clusters of {shape:?} in a grid of {grid:?}");
        return Err(Status::InvalidClusterSize.because(reason));
    }
    Ok(Some(shape))
}

/// # Safety
///
/// `pointers` is null, or has one pointer for each parameter, null or to a value of its size.
unsafe fn gather_parameters(kernel: &Kernel, pointers: *const *const u8) -> Outcome<Vec<u8>> {
    let mut bytes = vec![POISON; kernel.parameters.end() as usize];
    for (index, region) in kernel.parameters.0.iter().enumerate() {
        ensure(!pointers.is_null(), "the kernel's parameters are missing")?;
        // SAFETY: there is one pointer for each parameter.
        let value = unsafe { pointers.add(index).read() };
        ensure(!value.is_null(), "a parameter pointer is null")?;
        let to = &mut bytes[region.start as usize..region.end as usize];
        // SAFETY: the value has the parameter's size, as `to` does.
        unsafe { value.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
    }
    Ok(bytes)
}

pub fn log(name: &str, counts: Counts) -> Outcome {
    let Counts { wgmma, mma, mma_block_scale, cvt_fp8, read, loaded, multicast, bulk_store } =
        counts;
    let Some(mut file) = driver()?.config.log.as_ref() else { return Ok(()) };
    let line = format!(
        "{name} wgmma={wgmma} mma={mma} mma_block_scale={mma_block_scale} cvt_fp8={cvt_fp8} \
         read={read} loaded={loaded} multicast={multicast} bulk_store={bulk_store}\n"
    );
    file.write_all(line.as_bytes())
        .map_err(|error| Status::Unknown.because(format!("cannot log: {error}")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared: u32,
    stream: Handle,
    parameters: *const *const u8,
    extra: *const c_void,
) -> u32 {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let attributes = std::ptr::null();
    let config =
        LaunchConfig { grid, block, dynamic_shared, stream, attributes, attribute_count: 0 };
    // SAFETY: the two calls ask the same of `parameters`, and there are no attributes.
    unsafe { cuLaunchKernelEx(Some(&config), function, parameters, extra) }
}

/// `CUlaunchConfig`
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared: u32,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

/// `CUlaunchAttribute`. Only the start of its value need be initialised.
#[repr(C, align(8))]
struct LaunchAttribute {
    id: u32,
    padding: MaybeUninit<u32>,
    sizes: MaybeUninit<[u32; 3]>,
    rest: MaybeUninit<[u32; 13]>,
}

impl LaunchConfig {
    /// # Safety
    ///
    /// `attributes` is null, or has `attribute_count` items with the values that their ids call for.
    unsafe fn cluster(&self) -> Outcome<Option<[u32; 3]>> {
        const IGNORE: u32 = 0;
        const CLUSTER_DIMENSION: u32 = 4;
        let mut cluster = None;
        for index in 0..self.attribute_count as usize {
            ensure(!self.attributes.is_null(), "the launch's attributes are missing")?;
            // SAFETY: the list is that long.
            let attribute = unsafe { &*self.attributes.add(index) };
            match attribute.id {
                IGNORE => {}
                // SAFETY: this id's value is three sizes.
                CLUSTER_DIMENSION => cluster = Some(unsafe { attribute.sizes.assume_init() }),
                id => {
                    return Err(Status::NotSupported
                        .because(format!("launch attribute {id} is not emulated")));
                }
            }
        }
        Ok(cluster)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: Option<&LaunchConfig>,
    function: Handle,
    parameters: *const *const u8,
    extra: *const c_void,
) -> u32 {
    entry(|| {
        let (context, config) = (current()?, config.ok_or(Status::InvalidValue)?);
        let LaunchConfig { grid, block, dynamic_shared, stream, .. } = *config;
        let (module, index, limit) = function_named(context, function)?;
        let kernel = &module.kernels[index];
        check_shape(kernel, grid, block)?;
        // SAFETY: that is the contract of `attrs`.
        let cluster = cluster_of(context, kernel, grid, unsafe { config.cluster() }?)?;
        let name = &kernel.name;
        ensure(
            dynamic_shared <= limit,
            format_args!(
                "{name} asks for {dynamic_shared} bytes of dynamic shared memory, above its limit of {limit}"
            ),
        )?;
        ensure(extra.is_null(), "parameters in `extra` are not emulated")?;
        // SAFETY: that is the contract of `kernelParams`.
        let parameters = unsafe { gather_parameters(kernel, parameters) }?;
        let call = KernelCall {
            function,
            module,
            index,
            grid,
            block,
            cluster,
            dynamic_shared,
            parameters,
        };
        Work::Kernel(call).queue(stream)
    })
}
