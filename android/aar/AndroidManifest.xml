<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="dev.coretap">
  <uses-sdk android:minSdkVersion="@MIN_SDK@"/>
</manifest>
