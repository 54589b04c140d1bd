"""How speed and memory grow with envs, steps and workers: python benchmarks/scaling.py"""

from arena import Entry, footprint, race, ratio, spread

from rollspec.common.machine import usable_cores

if __name__ == "__main__":
    cores = usable_cores()
    sizes = [
        Entry("64 envs, 128 steps", "rollspec", "CartPole", cores),
        Entry("640 envs, 128 steps", "rollspec", "CartPole", cores, num_envs=640),
        Entry("64 envs, 1,280 steps", "rollspec", "CartPole", cores, {"steps": 1280}),
    ]
    rates = race(sizes, rounds=9, seconds=0.8)
    print("| CartPole | frames a second | times the first | PSS, MB |\n|---|---|---|---|")
    for entry, own in zip(sizes, rates, strict=True):
        print(f"| {entry.name} | {spread(own)} | {ratio(own, rates[0]):.2f} | {footprint(entry)[1]:,.0f} |")
    for policy in ("built-in", "same"):
        few, many = (footprint(Entry("", "rollspec", "CartPole", n, {"policy": policy}))[1] for n in (2, 8))
        name = "ProbabilisticActor" if policy == "same" else "built-in policy"
        print(f"\nWith the {name}, each further worker costs {(many - few) / 6:.0f} MB.")
