"""Derives the guest's device trees from QEMU's own.

Usage: device_trees.py FOLDER <STOCK.dts

    tri       three clusters, with a PMU each
    phone     the same, under the core names of a recent phone
    generic   the same, with PMUs that name no core: the kernel binds only the first
    tri-opp   tri, with operating points for the kernel's cpufreq-dt driver
    tri-idle  tri, with an idle state in which suspend-to-idle stops the clocks
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cluster:
    core: str
    phone_core: str
    cpus: range
    capacity: int
    steps_mhz: tuple[int, ...]


CLUSTERS = (
    Cluster("a53", "a55", range(4), 400, (300, 900, 1800)),
    Cluster("a57", "a76", range(4, 7), 800, (400, 1200, 2400)),
    Cluster("a72", "x1", range(7, 8), 1024, (500, 1500, 3000)),
)


def cpu_node(cpu: int) -> str:
    return f"&{{/cpus/cpu@{cpu}}}"


def without_node(tree: str, name: str, depth: int) -> str:
    indent = "\n" + "\t" * depth
    tree, count = re.subn(rf"{indent}{name} \{{.*?{indent}\}};", "", tree, flags=re.DOTALL)
    if count != 1:
        sys.exit(f"QEMU's device tree has {count} nodes named {name}, not one")
    return tree


def with_four_cell_interrupts(tree: str) -> str:
    """The fourth cell names a partition: the CPUs on which an interrupt is a PMU's."""

    def widen(match: re.Match[str]) -> str:
        cells = match[1].split()
        specifiers = (" ".join([*cells[i : i + 3], "0"]) for i in range(0, len(cells), 3))
        return f"interrupts = <{' '.join(specifiers)}>"

    tree = re.sub(r"interrupts = <([^>]*)>", widen, tree)
    return tree.replace("#interrupt-cells = <0x03>", "#interrupt-cells = <4>")


def three_clusters(stock: str) -> str:
    # Devices are on virtio-mmio, and PCI's interrupt map would need widening too.
    tree = without_node(stock, r"pcie@\w+", depth=1)
    tree = without_node(tree, "pmu", depth=1)
    tree = without_node(tree, "cpu-map", depth=2)
    tree = re.sub(r"\n\t\t(rng|kaslr)-seed = [^;]*;", "", tree)
    tree = with_four_cell_interrupts(tree)
    (gic,) = re.findall(r"\t(intc@\w+) \{", tree)
    for i, cluster in enumerate(CLUSTERS):
        cpus = [cpu_node(cpu) for cpu in cluster.cpus]
        cores = " ".join(f"core{j} {{ cpu = <{cpu}>; }};" for j, cpu in enumerate(cpus))
        tree += f"""
            &{{/{gic}}} {{ ppi-partitions {{
                part{i}: interrupt-partition-{i} {{ affinity = <{" ".join(cpus)}>; }};
            }}; }};
            / {{ pmu-{cluster.core} {{
                compatible = "arm,cortex-{cluster.core}-pmu";
                interrupts = <1 7 4 &part{i}>;
            }}; }};
            &{{/cpus}} {{ cpu-map {{ cluster{i} {{ {cores} }}; }}; }};
        """
        for cpu in cpus:
            tree += f"""{cpu} {{
                compatible = "arm,cortex-{cluster.core}";
                capacity-dmips-mhz = <{cluster.capacity}>;
            }};"""
    return tree


def with_phone_cores(tree: str) -> str:
    for cluster in CLUSTERS:
        tree = tree.replace(f"cortex-{cluster.core}", f"cortex-{cluster.phone_core}")
    return tree


def operating_points() -> str:
    nodes = ""
    for i, cluster in enumerate(CLUSTERS):
        steps = " ".join(
            f"opp-{mhz} {{ opp-hz = /bits/ 64 <{mhz * 10**6}>; clock-latency-ns = <100000>; }};"
            for mhz in cluster.steps_mhz
        )
        nodes += f"""/ {{
            clk{i}: cpuclk{i} {{
                compatible = "fixed-clock";
                #clock-cells = <0>;
                clock-frequency = <{cluster.steps_mhz[-1] * 10**6}>;
            }};
            opp{i}: opp-table-{i} {{ compatible = "operating-points-v2"; opp-shared; {steps} }};
        }};"""
        for cpu in cluster.cpus:
            nodes += f"{cpu_node(cpu)} {{ clocks = <&clk{i}>; operating-points-v2 = <&opp{i}>; }};"
    return nodes


def idle_state() -> str:
    """Without a cpuidle driver a suspended kernel keeps time, and BOOTTIME equals MONOTONIC."""
    nodes = """&{/cpus} { idle-states {
        entry-method = "psci";
        sleep: cpu-sleep {
            compatible = "arm,idle-state";
            arm,psci-suspend-param = <1>;
            entry-latency-us = <100>;
            exit-latency-us = <100>;
            min-residency-us = <1000000>;
        };
    }; };"""
    for cluster in CLUSTERS:
        for cpu in cluster.cpus:
            nodes += f"{cpu_node(cpu)} {{ cpu-idle-states = <&sleep>; }};"
    return nodes


def main() -> None:
    folder = Path(sys.argv[1])
    tri = three_clusters(sys.stdin.read())
    trees = {
        "tri": tri,
        "phone": with_phone_cores(tri),
        "generic": re.sub(r"arm,cortex-a\d+-pmu", "arm,armv8-pmuv3", tri),
        "tri-opp": tri + operating_points(),
        "tri-idle": tri + idle_state(),
    }
    for name, source in trees.items():
        (folder / f"{name}.dts").write_text(source)


if __name__ == "__main__":
    main()
