//! Serves kernels.rs to gate: greets, then reads the frame, runs a kernel and writes the frame back.

mod kernels;

use kernels::Matrix;
use std::collections::HashMap;
use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;
use std::str::FromStr;

/// The words of each line, by its key: "frame", "dim rows", "array x" and so on.
#[derive(Default)]
struct Request(HashMap<String, Vec<String>>);

impl Request {
    fn add(&mut self, line: &str) {
        let mut words: Vec<String> = line.split(' ').map(String::from).collect();
        let named = ["dim", "param", "array"].contains(&words[0].as_str());
        let values = words.split_off(if named { 2 } else { 1 });
        self.0.insert(words.join(" "), values);
    }

    fn get<T: FromStr>(&self, key: &str, index: usize) -> T {
        self.0[key][index].parse().unwrap_or_else(|_| panic!("cannot read {key}"))
    }

    /// An array's first byte in the frame, and its stride.
    fn array(&self, name: &str) -> (usize, usize) {
        let key = format!("array {name}");
        (self.get(&key, 1), self.get(&key, 2))
    }
}

fn bytes(floats: &mut [f32]) -> &mut [u8] {
    // SAFETY: any four bytes are an f32, and a byte needs no alignment.
    unsafe { std::slice::from_raw_parts_mut(floats.as_mut_ptr().cast(), floats.len() * 4) }
}

fn run(request: &Request, frame: &mut [f32]) -> Result<(), String> {
    let dim = |name: &str| request.get::<usize>(&format!("dim {name}"), 0);
    // The arrays lie in the frame in order, with `out` last.
    let ((x_start, x_stride), (out_start, out_stride)) = (request.array("x"), request.array("out"));
    let (inputs, out) = frame.split_at_mut(out_start / 4);
    let (before_x, from_x) = inputs.split_at_mut(x_start / 4);
    let x = Matrix { data: from_x, stride: x_stride };
    match (request.0["kernel"][0].as_str(), request.0["type"][0].as_str()) {
        ("matmul_q8_0", "Q8_0") => {
            let (start, stride) = request.array("w");
            let w = Matrix { data: &bytes(before_x)[start..], stride };
            kernels::matmul_q8_0(w, x, out, out_stride, ["rows", "cols", "batch"].map(dim));
        }
        ("rms_norm", "F32") => {
            let weight = &from_x[(request.array("weight").0 - x_start) / 4..];
            let eps = request.get("param eps", 0);
            kernels::rms_norm(x, weight, out, out_stride, ["rows", "cols"].map(dim), eps);
        }
        (kernel, kind) => return Err(format!("there is no kernel {kernel} for {kind}")),
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let path = std::env::var("GATE_FRAME").expect("gate starts this program; try `gate run`");
    let shared = OpenOptions::new().read(true).write(true).open(path)?;
    // Rust flushes standard output at each line. On a GPU: "kind gpu", and "device" with its name.
    println!("gate 1\nkind cpu\narchitecture {}\nready", std::env::consts::ARCH);

    let mut request = Request::default();
    for line in io::stdin().lines() {
        let line = line?;
        if line != "end" {
            request.add(&line);
            continue;
        }
        let number: u64 = request.get("run", 0);
        let mut frame = vec![0f32; request.get::<usize>("frame", 0) / 4];
        shared.read_exact_at(bytes(&mut frame), 0)?;
        match run(&request, &mut frame) {
            Ok(()) => {
                shared.write_all_at(bytes(&mut frame), 0)?; // all of it, so that stray writes show
                println!("done {number}");
            }
            Err(reason) => println!("failed {number} {reason}"),
        }
        request = Request::default();
    }
    Ok(())
}
