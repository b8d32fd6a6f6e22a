package dev.coretap.sample;

import dev.coretap.Coretap;
import dev.coretap.Recording;
import dev.coretap.Section;
import java.io.File;
import java.util.Arrays;
import java.util.Random;

/** The sample's work. It needs nothing of Android, so it also runs on a desktop: Frames OUTPUT. */
@SuppressWarnings("try")
public final class Frames {
    private Frames() {}

    public static void main(String[] arguments) {
        record(new File(arguments[0]));
    }

    static void record(File file) {
        try (Recording recording = Recording.builder().intervalMillis(10).output(file).start()) {
            drawAll();
        }
    }

    static void drawAll() {
        Random random = new Random(1);
        for (int frame = 0; frame < 30; frame++) {
            try (Section whole = Coretap.section("frame")) {
                int[] pixels = decode(random);
                try (Section section = Coretap.section("sort")) {
                    Arrays.sort(pixels);
                }
                Coretap.counter("median pixel", pixels[pixels.length / 2]);
            }
            if (frame == 0) {
                Coretap.mark("first frame");
            }
        }
    }

    private static int[] decode(Random random) {
        try (Section section = Coretap.section("decode")) {
            int[] pixels = new int[100_000];
            for (int at = 0; at < pixels.length; at++) {
                pixels[at] = random.nextInt(1 << 16);
            }
            return pixels;
        }
    }
}
