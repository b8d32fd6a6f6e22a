<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="dev.coretap.sample">
  <!-- Debuggable, so that run-as can fetch its trace and an agent can count it from outside. -->
  <application android:label="coretap sample" android:debuggable="true" android:extractNativeLibs="false">
    <profileable android:shell="true"/>
    <activity android:name=".MainActivity" android:exported="true">
      <intent-filter>
        <action android:name="android.intent.action.MAIN"/>
        <category android:name="android.intent.category.LAUNCHER"/>
      </intent-filter>
    </activity>
  </application>
</manifest>
