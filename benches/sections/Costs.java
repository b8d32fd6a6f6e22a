import dev.coretap.Coretap;
import dev.coretap.Recording;
import java.io.File;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.Arrays;

/** The calls of costs.c from Java, measured in the same way once they are compiled. */
@SuppressWarnings("try")
public final class Costs {
    private static final int BATCHES = 101;
    private static final int WARM_BATCHES = 50;
    private static final int CALLS = 5000;

    private Costs() {}

    public static void main(String[] arguments) throws InterruptedException {
        measure("mark, not recording", Costs::marks);
        measure("section, not recording", Costs::sections);
        record("mark", Costs::marks, "rss", "java-mark.ctap");
        record("section, rusage", Costs::sections, "task-clock,faults,minor-faults,major-faults,cs", "java-rusage.ctap");
        if (Coretap.events("cpu-migrations").get(0).isAvailable()) {
            record("section, perf (sw)", Costs::sections, "sw", "java-perf.ctap");
        }
    }

    private static void marks() {
        for (int call = 0; call < CALLS; call++) {
            Coretap.mark("first frame");
        }
    }

    private static void sections() {
        for (int call = 0; call < CALLS; call++) {
            Coretap.section("decode").close();
        }
    }

    private static void record(String what, Runnable batch, String events, String trace) throws InterruptedException {
        try (Recording recording = Recording.builder().events(events).output(new File(trace)).start()) {
            measure(what, batch);
        }
    }

    private static void measure(String what, Runnable batch) throws InterruptedException {
        ThreadMXBean threads = ManagementFactory.getThreadMXBean();
        double[] costs = new double[BATCHES];
        for (int at = -WARM_BATCHES; at < BATCHES; at++) {
            long start = threads.getCurrentThreadCpuTime();
            batch.run();
            costs[Math.max(at, 0)] = (double) (threads.getCurrentThreadCpuTime() - start) / CALLS;
            Thread.sleep(10);
        }
        Arrays.sort(costs);
        System.out.printf("Java  %-28s %8.1f%n", what, costs[BATCHES / 2]);
    }
}
