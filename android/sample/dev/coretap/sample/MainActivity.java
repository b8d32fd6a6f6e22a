package dev.coretap.sample;

import android.app.Activity;
import android.os.Bundle;
import android.view.View;
import android.widget.Button;
import android.widget.LinearLayout;
import android.widget.ScrollView;
import android.widget.TextView;
import dev.coretap.Coretap;
import dev.coretap.Event;
import dev.coretap.Server;
import java.io.File;

/** Draws some frames at the press of a button: for a host that is recording, or else into files/sample.ctap. */
public final class MainActivity extends Activity implements View.OnClickListener {
    /** It lives as long as the process, which may see several activities. */
    private static Server server;

    private TextView text;

    @Override
    protected void onCreate(Bundle saved) {
        super.onCreate(saved);
        if (server == null) {
            server = Coretap.serve();
        }
        Button button = new Button(this);
        button.setText("Draw 30 frames");
        button.setOnClickListener(this);
        text = new TextView(this);
        ScrollView scroller = new ScrollView(this);
        scroller.addView(text);
        LinearLayout layout = new LinearLayout(this);
        layout.setOrientation(LinearLayout.VERTICAL);
        layout.setFitsSystemWindows(true);
        layout.addView(button);
        layout.addView(scroller);
        setContentView(layout);
    }

    @Override
    public void onClick(View button) {
        button.setEnabled(false);
        new Thread("frames") {
            @Override
            public void run() {
                String outcome = draw();
                runOnUiThread(new Runnable() {
                    @Override
                    public void run() {
                        text.setText(outcome);
                        button.setEnabled(true);
                    }
                });
            }
        }.start();
    }

    private String draw() {
        if (Coretap.isRecording()) {
            Frames.drawAll();
            return "The host has recorded the frames.";
        }
        File file = new File(getFilesDir(), "sample.ctap");
        StringBuilder outcome = new StringBuilder();
        try {
            Frames.record(file);
            outcome.append("Recorded ").append(file).append('\n');
            for (Event event : Coretap.events("0x08,sw,ipc")) {
                outcome.append('\n').append(event);
            }
        } catch (RuntimeException failure) {
            outcome.append(failure);
        }
        return outcome.toString();
    }
}
