//! Another library's kernel, which waits for something that the process has yet to launch.

use std::ffi::c_void;

use oxccl::Settings;
use oxccl::cudarc::driver::{result, sys};

use crate::backend::GPU;
use crate::{Arena, Backend};

/// It gives up after 20 seconds, so that a deadlock is a failure and not a hang.
const SOURCE: &str = r#"
extern "C" __global__ void wait(volatile unsigned char* words) {
  for (int polls = 0; polls < 20000 && words[0] == 0; ++polls) __nanosleep(1000000);
  words[1] = words[0];
}"#;

/// The kernel, and the words that release it and that it answers in.
pub struct ForeignKernel(sys::CUfunction, Arena);

impl ForeignKernel {
    /// Loads it, which waits for all running kernels.
    pub fn load() -> Self {
        let compiler = Settings::from_env().unwrap().compiler();
        let image = compiler.cubin(SOURCE, GPU.sm).unwrap();
        let mut words = Arena::new(Backend::Gpu, 2);
        words.write(0, &[0, 0]);
        // SAFETY: the image is whole, and has this kernel.
        let kernel = unsafe {
            let module = result::module::load_data(image.as_ptr().cast()).unwrap();
            result::module::get_function(module, c"wait".into()).unwrap()
        };
        Self(kernel, words)
    }

    /// Launches it on a stream that no rank uses.
    pub fn start(&self) {
        self.start_blocks(1, 1);
    }

    /// The same with so many `blocks` of `threads`, which an idle GPU puts on an SM each.
    pub fn start_blocks(&self, blocks: u32, threads: u32) {
        let mut words = self.1.address(0, 2);
        let mut arguments = [(&raw mut words).cast::<c_void>()];
        let [grid, block] = [blocks, threads].map(|it| (it, 1, 1));
        // SAFETY: the kernel takes this argument.
        unsafe {
            result::launch_kernel(
                self.0,
                grid,
                block,
                0,
                Backend::Gpu.stream(5),
                &mut arguments,
            )
        }
        .unwrap();
    }

    /// Releases it, and says whether it had not given up.
    pub fn was_still_waiting(mut self) -> bool {
        self.1.write(0, &[1]);
        Backend::Gpu.streams()[5].synchronize().unwrap();
        self.1.read(1, 1) == [1]
    }
}
