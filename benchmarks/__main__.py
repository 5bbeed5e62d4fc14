"""Run the benchmarks of the RVM and NUTS: ``python -m benchmarks``."""

from benchmarks import calibration, convergence, nuts, rvm, scaling, sharing

if __name__ == "__main__":
    for benchmark in (rvm, nuts, scaling, convergence, calibration, sharing):
        benchmark.main()
